"""The command line: options derived from the functions in `api`, and expected errors printed as one line."""

import argparse
import inspect
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin, get_type_hints

import docstring_parser

from syn2real import api
from syn2real.config import Settings
from syn2real.config_loading import get_setting_types
from syn2real.errors import InputError, format_error
from syn2real.yaml_loading import parse_yaml

BOOLEAN_VALUES = ("true", "false", "yes", "no", "on", "off", "1", "0", "null")


@dataclass(frozen=True)
class Command:
    """A subcommand.

    Attributes:
        function: Its signature and docstring define the options.
        sections: The sections of the settings that are accepted as dotted flags.
        has_positional: Whether the function's first parameter is a positional argument.
    """

    function: Callable[..., Any]
    sections: tuple[str, ...] = ()
    has_positional: bool = True


TRAINING_SECTIONS = ("dataset", "generator", "detector", "trainer", "sampling", "augmentation")
COMMANDS = {
    "run": Command(api.run, (*TRAINING_SECTIONS, "adaptation")),
    "study": Command(api.study, (*TRAINING_SECTIONS, "adaptation", "quality")),
    "predict": Command(api.predict),
    "prepare": Command(api.prepare, ("dataset",)),
    "train": Command(api.train, (*TRAINING_SECTIONS, "quality")),
    "generate": Command(api.generate, has_positional=False),
    "label": Command(api.label),
    "export": Command(api.export),
    "evaluate": Command(api.evaluate, ("quality",)),
    "report": Command(api.report),
    "ui": Command(api.ui, has_positional=False),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status.

    Args:
        arguments: The command's name and options. By default, those of the process.
    """
    name, *options = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print("usage: syn2real COMMAND [--help]\n")
        for name, command in COMMANDS.items():
            print(f"  {name:10}{_parse_docstring(command.function).short_description}")
        return 0
    # SystemExit unwinds the stack, so MLflow runs are marked and child processes are stopped.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        if name not in COMMANDS:
            raise InputError(f"{name}: no such command; choose from {', '.join(COMMANDS)}")
        COMMANDS[name].function(**CommandParser(name).parse_options(options))
    except InputError as error:
        for line in str(error).splitlines():
            print(f"syn2real: {line}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"syn2real: {error.filename or name}: {error.strerror or error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


class CommandParser(argparse.ArgumentParser):
    """The parser of one command. Values are validated by the command's function.

    Args:
        name: A key of COMMANDS.
    """

    def __init__(self, name: str) -> None:
        command = COMMANDS[name]
        docstring = _parse_docstring(command.function)
        description = f"{docstring.short_description} {docstring.long_description or ''}"
        super().__init__(
            f"syn2real {name}", description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )
        self._boolean_flags: set[str] = set()
        hints, descriptions = get_type_hints(command.function), _get_descriptions(command.function)
        for index, (option, parameter) in enumerate(inspect.signature(command.function).parameters.items()):
            if index == 0 and command.has_positional:
                nargs = ("+" if parameter.default is parameter.empty else "*") if hints[option] == api.Paths else None
                self.add_argument(option, nargs=nargs, help=descriptions[option])
                self.usage = f"%(prog)s {option}{' ...' * (hints[option] == api.Paths)} [options]"
            elif option != "overrides":
                self._add_flag(self, option, hints[option], parameter.default, descriptions[option])
        for section in command.sections:
            defaults = getattr(Settings(), section)
            group = self.add_argument_group(section, _parse_docstring(type(defaults)).short_description)
            for setting, text in _get_descriptions(type(defaults)).items():
                option = f"{section}.{setting}"
                self._add_flag(group, option, get_setting_types()[option], getattr(defaults, setting), text)

    def parse_options(self, arguments: Sequence[str]) -> dict[str, Any]:
        """Return the keyword arguments for the command's function, with dotted flags in `overrides`.

        Args:
            arguments: The command line after the command's name.
        """
        # A bare boolean flag must not consume the positional argument after it.
        explicit = [
            f"{argument}=true"
            if argument in self._boolean_flags and following.lower() not in BOOLEAN_VALUES
            else argument
            for argument, following in zip(arguments, [*arguments[1:], ""], strict=False)
        ]
        options = vars(self.parse_args(explicit))
        overrides = {name: options.pop(name) for name in list(options) if "." in name}
        return options | ({"overrides": overrides} if overrides else {})

    def error(self, message: str) -> NoReturn:
        """Raise InputError instead of printing the usage and exiting.

        Args:
            message: argparse's description of the error.
        """
        raise InputError(f"{format_error(message)} (see {self.prog} --help)")

    def _add_flag(self, group: Any, name: str, annotation: Any, default: Any, description: str) -> None:
        is_required, value_type = default is inspect.Parameter.empty, _get_value_type(annotation)
        options: dict[str, Any] = {"metavar": name.rpartition(".")[2].upper()}
        if annotation in api.PATH_TYPES:
            options |= {"nargs": "+", "action": "extend"} if annotation == api.Paths else {}
        elif value_type is str:  # not parsed as YAML, which would convert a class named 2015 or `no`
            options["type"] = lambda text: None if text == "null" and default is None else text
        else:
            options["type"] = _parse_yaml_value
        if value_type is bool:
            self._boolean_flags.add(f"--{name}")
            options |= {"metavar": "true|false", "nargs": "?"}
        elif get_origin(value_type) is Literal:
            options["metavar"] = f"{{{','.join(get_args(value_type))}}}"
        if is_required:
            description += " Required."
        elif default not in (None, ()):
            description += f" Default: {' '.join(default) if isinstance(default, tuple) else default}."
        group.add_argument(f"--{name}", required=is_required, help=description, **options)


def _get_value_type(annotation: Any) -> Any:
    """Strip `| None` and `Annotated` from an annotation."""
    while get_origin(annotation) in (Union, Annotated):
        annotation = get_args(annotation)[0]
    return annotation


def _parse_yaml_value(text: str) -> Any:
    try:
        value = parse_yaml(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not a valid YAML value: {format_error(error)}") from None
    return text if type(value) is int else value


def _parse_docstring(documented: object) -> docstring_parser.Docstring:
    return docstring_parser.parse(inspect.getdoc(documented) or "", docstring_parser.Style.GOOGLE)


def _get_descriptions(documented: object) -> dict[str, str]:
    return {parameter.arg_name: parameter.description or "" for parameter in _parse_docstring(documented).params}
