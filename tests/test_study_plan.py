import shutil
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import yaml

from syn2real.cli import main
from syn2real.config_loading import load_settings
from syn2real.studies.planner import Planner
from syn2real.studies.spec import read_spec

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
PAPER_STUDY = EXPERIMENTS / "studies/paper.yaml"


def build_plan(path=PAPER_STUDY, preset="cpu", **fields):
    if fields:
        Path("mine.yaml").write_text(yaml.safe_dump({"extends": str(path), **fields}))
        path = Path("mine.yaml")
    return Planner(read_spec(path), path, preset, {}).build_plan()


@cache
def get_paper_step_keys():
    return frozenset(step.key for step in build_plan().steps)


def list_new_steps(**fields):
    """Return the steps that the paper's study gains when `fields` replace its own."""
    return [step for step in build_plan(**fields).steps if step.key not in get_paper_step_keys()]


@pytest.mark.parametrize("path", sorted(PAPER_STUDY.parent.glob("*.yaml")), ids=lambda path: path.stem)
def test_dry_run_lists_every_step_and_writes_nothing(path, capsys):
    assert main(["study", str(path), "--out", "out", "--preset", "cpu", "--dry_run"]) == 0
    listed_names = [line.split()[2] for line in capsys.readouterr().out.splitlines()]
    assert listed_names
    assert listed_names == [step.name for step in build_plan(path).steps]
    assert not list(Path().iterdir())


def test_step_keys_match_earlier_releases_when_range_is_disabled():
    def list_detector_names(use_range):
        settings = {"detector.network": "small", "detector.use_range": use_range}
        Path("mine.yaml").write_text(yaml.safe_dump({"data": "simulated", "mixes": ["real"], "settings": settings}))
        return [row.step.name for row in build_plan(Path("mine.yaml")).detectors]

    assert list_detector_names(False)[0] == "detector-2670b02c8eef"
    assert not set(list_detector_names(False)) & set(list_detector_names(True))


def test_paper_study_uses_paper_settings_and_trains_each_unet_once():
    plan = build_plan(preset="gpu")
    generators = [step.settings for step in plan.steps if step.kind == "generator"]
    assert Counter(settings["generator.network"] for settings in generators) == {"unet": 3, "dcgan": 3}
    assert Counter(row.table for row in plan.detectors) == {"equal epochs": 27, "equal steps": 27}
    assert {row.step.settings["detector.steps"] for row in plan.detectors if row.table == "equal steps"} == {
        50 * 600 / 4
    }
    for name, step_settings in (
        ("paper_ddim", generators[0]),
        ("dcgan", generators[1]),
        ("paper_mask_rcnn", plan.detectors[0].step.settings),
    ):
        standalone_settings = load_settings("gpu", EXPERIMENTS / f"{name}.yaml").to_flat_dict()
        keys = [key for key in step_settings if key.startswith(("generator.", "detector.")) and ".use_" not in key]
        assert keys
        assert {key: step_settings[key] for key in keys} == {key: standalone_settings[key] for key in keys}


@pytest.mark.parametrize(
    ("settings", "expected_kinds"),
    [
        ({"quality.features": "dinov2"}, {"quality"}),
        ({"detector.learning_rate": 0.01}, {"detector", "labels", "noisy"}),
        ({"dataset.test_objects": 20}, {"detector", "labels", "noisy"}),
        ({"detector.synthetic_share": 0.9, "experiment": "other", "quality.monitored_samples": 8}, set()),
    ],
)
def test_changed_setting_invalidates_only_dependent_steps(settings, expected_kinds):
    assert {step.kind for step in list_new_steps(settings=settings)} == expected_kinds


def test_ddim_step_count_invalidates_no_generator_or_unrelated_mix():
    new_steps = list_new_steps(settings={"generator.ddim_steps": 100})
    assert all("DDIM" in step.title or "Noisy DDPM" in step.title for step in new_steps)
    assert Counter(step.kind for step in new_steps)["detector"] == 5 * 2 * 3


def test_new_seed_or_mix_adds_only_its_own_steps():
    seed_steps = list_new_steps(seeds=[0, 1, 2, 3])
    # Generators and samples are shared between seeds. The detectors are 9 mixes in 2 arms, and the labeler.
    expected_counts = {"augmented": 1, "labels": 2, "noisy": 2, "detector": 9 * 2 + 1}
    assert Counter(step.kind for step in seed_steps) == expected_counts
    assert all("seed 3" in step.title for step in seed_steps)
    mix_steps = list_new_steps(mixes=["Original", "real+DDIM"], contrasts=[], seeds=[0])
    assert [step.kind for step in mix_steps] == ["detector"] * 2


def test_share_generators_reuses_generators_but_not_detectors():
    for share_generators, seeds in ((True, {0}), (False, {0, 1, 2})):
        plan = build_plan(share_generators=share_generators)
        assert {step.settings["seed"] for step in plan.steps if step.kind in ("generator", "samples")} == seeds
        assert (len(plan.qualities), len({row.step for row in plan.detectors})) == (9 * len(seeds), 54)


def test_data_step_key_depends_on_content_not_path(write_yolo_dataset):
    directory = write_yolo_dataset(count=2)

    def get_data_key(path):
        return build_plan(data=str(path), test=[]).steps[0].key

    original_key = get_data_key(directory)
    assert get_data_key(shutil.copytree(directory, "moved")) == original_key
    (directory / "0.txt").write_text("")
    assert get_data_key(directory) != original_key


def test_train_objects_limit_applies_to_generator_and_labeler():
    plan = build_plan(arms={"few": {"dataset.train_objects": 25}}, compare=[])
    assert {step.settings.get("dataset.train_objects", 25) for step in plan.steps} == {25}


@pytest.mark.parametrize(("name", "row_count"), [("benchmark", 18), ("benchmark_reverse", 13)])
def test_benchmark_mixes_have_equal_steps_and_no_label_rows_use_no_real_object(name, row_count):
    plan = build_plan(PAPER_STUDY.with_name(f"{name}.yaml"), seeds=[0])
    assert len({row.step for row in plan.detectors}) == len(plan.detectors) == row_count
    assert {step.kind for step in plan.steps} == {"data", "seabed", "detector"}  # no generator, and no second stage
    assert {
        tuple(row.step.settings[f"detector.{key}"] for key in ("network", "steps", "batch_size"))
        for row in plan.detectors
    } == {("dense", load_settings("cpu").detector.steps, load_settings("cpu").detector.batch_size)}
    for row in plan.detectors:
        settings, parts = row.step.settings, row.name.split("+")
        assert settings["detector.use_real"] == ("real" in parts) == (row.table != "no labels")
        assert settings.get("detector.sources", []) == sorted({"rendered", "pasted"} & set(parts))
        assert [step.kind for step in row.step.dependencies] == ["data"] + ["seabed"] * ("own site" in parts)
    (unlabelled_step,) = (row.step for row in plan.detectors if row.table == "no labels")
    assert unlabelled_step.settings["detector.sources"] == ["rendered"]
    for step in (unlabelled_step, unlabelled_step.dependencies[1]):
        assert (step.settings["detector.use_real"], step.settings["dataset.train_objects"]) == (False, None)


def test_small_detector_mixes_have_same_control_and_step_count_and_reuse_steps():
    study = {"data": "simulated", "seeds": [0], "settings": {"detector.network": "small"}}
    study["sources"] = {"pasted": {"make": "pasted", "count": 4}, "inpainted": {"make": "generated", "count": 4}}
    study["mixes"] = ["real", "real+pasted", "real+inpainted", "real+site", "real+site+pasted", "real+site+inpainted"]
    study["mixes"].append("real+own site+inpainted")
    Path("mine.yaml").write_text(yaml.safe_dump(study))
    plan = build_plan(Path("mine.yaml"))
    *rows, control = plan.detectors
    adapted = [step for step in plan.steps if step.kind == "adapted"]
    assert {(step.dependencies[1], step.settings["adaptation.steps"]) for step in adapted} == {
        (control.step, load_settings("cpu").adaptation.steps)
    }
    assert (len(rows), len(adapted)) == (7, 3 + 3 * 2)
    assert Counter(step.kind for step in plan.steps if step.kind in ("generator", "seabed")) == {
        "generator": 1,
        "seabed": 2,
    }
    for step in adapted:  # objects are composited only onto the fold that their detector adapts to
        background_steps = {
            dependency
            for consumer in (step, *step.dependencies[2:])
            for dependency in consumer.dependencies
            if dependency.kind == "seabed"
        }
        assert len(background_steps) == ("site" in step.title)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("mixes: [real]", "data: Field required"),
        ("data: a\nmixs: [real]", "mixs: there is no such field"),
        ("data: a\nmixes: [real+DDMP]", "needs DDMP, which is not a source"),
        ("data: a\nmixes: [real, real]", "listed twice"),
        ("data: a\nmixes: [real]\nsettings: {detector: {step: 1}}", "no setting called detector.step"),
        ("data: a\nmixes: [real]\narms: {x: {detector.steps: 0}}", "detector.steps must be greater than or equal to 1"),
        ("data: a\nmixes: [real]\nsettings: {seed: 1}", "a study sets seed itself"),
        ("data: a\nmixes: [n]\nsources: {n: {make: noisy, of: n, by: 1}}", "not a source above it"),
        (f"data: a\nmixes: [real]\nseeds: {list(range(2001))}", "the limit is 2000"),
        ("data: a\nmixes: [site]", "mix site must have real"),
        ("data: a\nmixes: [real]\narms: {x: {mixes: [real+site]}}", "arm x: its mixes must be"),
        ("extends: bad.yaml", "extends itself"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_study_file_is_rejected_before_any_step(text, expected_message, run_expecting_error):
    Path("bad.yaml").write_text(text)
    line = run_expecting_error("study", "bad.yaml", "--out", "out", "--preset", "smoke")
    assert "bad.yaml: " in line
    assert expected_message in line
    assert not Path("out").exists()
