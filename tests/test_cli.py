"""The command line's options, and the typed functions behind them."""

import inspect
import subprocess
import sys
from dataclasses import FrozenInstanceError, fields
from typing import get_type_hints

import docstring_parser
import pytest

import syn2real
from syn2real.cli import COMMANDS, CommandParser
from syn2real.config import Settings
from syn2real.config_loading import get_setting_types, load_settings

NO_TORCH_SCRIPT = """
import contextlib, sys, syn2real
from syn2real.cli import COMMANDS, main
assert issubclass(syn2real.errors.InputError, Exception)
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
    assert main([name, "--mistyped", "1"]) == 2
assert main(["prepare", "simulated", "--out", "data", "--preset", "smoke"]) == 0
assert "torch" not in sys.modules
"""
REQUIRED_OPTIONS = {"predict": ["--model", "m"]}
BOOLEAN_FLAGS = [
    (name, option)
    for name, command in COMMANDS.items()
    for option, hint in (get_type_hints(command.function) | get_setting_types()).items()
    if hint in (bool, bool | None)
    if option in inspect.signature(command.function).parameters or option.rpartition(".")[0] in command.sections
]


def parse(name, *arguments):
    options = CommandParser(name).parse_options([*arguments, "--out", "out", *REQUIRED_OPTIONS.get(name, [])])
    return options | options.pop("overrides", {})


def test_help_mistyped_options_and_prepare_do_not_import_torch():
    result = subprocess.run([sys.executable, "-c", NO_TORCH_SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--detector.steps" in result.stdout


@pytest.mark.parametrize(("name", "option"), BOOLEAN_FLAGS)
def test_boolean_flag_works_bare_and_with_a_value(name, option):
    flag = f"--{option}"
    assert parse(name, "input", flag)[option] is True
    assert parse(name, flag, "input") == parse(name, "input", flag, "true") == parse(name, f"{flag}=true", "input")
    assert parse(name, flag, "false", "input")[option] is parse(name, "input", f"{flag}=False")[option] is False
    assert option not in parse(name, "input")


def test_paths_and_names_are_not_parsed_as_yaml():
    options = parse("run", "2015", "a: b", "--dataset.only_class", "no", "--site", "1", "--site", "null")
    assert (options["labelled"], options["dataset.only_class"], options["site"]) == (
        ["2015", "a: b"],
        "no",
        ["1", "null"],
    )


def test_flag_values_are_converted_to_their_settings_types():
    flags = ["--detector.steps", "010", "--detector.learning_rate", "5e-4", "--generator.channels", "[8, 16]"]
    flags += ["--dataset.object_px", "30", "--detector.epochs", "null", "--detector.init_args", "{width: 3}"]
    settings = load_settings("cpu", overrides=CommandParser("train").parse_options(["a.yaml", *flags])["overrides"])
    detector = settings.detector
    assert (detector.steps, detector.learning_rate, detector.epochs, detector.init_args) == (
        10,
        5e-4,
        None,
        {"width": 3},
    )
    assert (settings.generator.channels, repr(settings.dataset.object_px)) == ([8, 16], "30.0")
    with pytest.raises(FrozenInstanceError):
        settings.detector.steps = 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seed": -1}, "seed must be greater than or equal to 0; got -1"),
        ({"devices": 0}, "devices must be greater than or equal to 1"),
        ({"preset": "tpu"}, "preset must be 'smoke', 'cpu' or 'gpu'; got 'tpu'"),
        ({"overrides": {"detector.steps": True}}, "detector.steps must be a number; got True"),
        ({"overrides": {"detector.steps": None}}, "detector.steps must be a valid integer; got None"),
        ({"overrides": {"detector.learning_rate": float("nan")}}, "detector.learning_rate must be"),
    ],
)
def test_function_rejects_invalid_option(options, expected):
    with pytest.raises(syn2real.errors.InputError, match=expected):
        syn2real.run("simulated", "out", **{"preset": "smoke"} | options)


def test_every_public_parameter_and_setting_is_documented():
    documented = [getattr(syn2real, name) for name in syn2real.__all__]
    documented += [
        getattr(module, name) for module in (syn2real.models, syn2real.datamodules) for name in module.__all__
    ]
    documented += [field.default_factory for field in fields(Settings) if callable(field.default_factory)]
    documented = [value for value in documented if callable(value) and value is not syn2real.models.BaseModule]
    assert len(documented) > 25
    for value in documented:
        described = {parameter.arg_name for parameter in docstring_parser.parse(value.__doc__).params}
        assert set(inspect.signature(value).parameters) <= described, value
