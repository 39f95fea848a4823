"""Scores depend on neither the order of labels nor the order of a study's mixes, and use a chip's true scale."""

import csv
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from labels import YOLO_ROW, create_speckle, read_files

from syn2real.datasets.deduplication import inspect_scenes
from syn2real.datasets.storage import open_dataset, save_dataset
from syn2real.metrics.detection import match_detections, matches_by_distance, matches_by_iou
from syn2real.structures.scenes import Instance, Scene
from syn2real.studies.report import _write_csv
from syn2real.transforms.crops import write_chips
from syn2real.transforms.preprocessing import PreprocessingConfig, SceneSampler


def create_instance(x, label="mine", score=1.0, width=20):
    return Instance((x, 0, x + width, 20), label, score=score)


def get_matches(targets, contacts, rule=matches_by_distance):
    pairs = match_detections(Scene(Path(), (100, 100), targets), contacts, rule)
    return [(contact, None if index is None else targets[index]) for contact, index in pairs]


@pytest.mark.parametrize("order", [1, -1])
def test_match_detections_takes_nearest_object(order):
    targets = [create_instance(0, "rock"), create_instance(18)][::order]
    contacts = [create_instance(17, score=0.9), create_instance(-5, "rock", 0.8)]
    assert [target.label for _, target in get_matches(targets, contacts)] == ["mine", "rock"]


INSTANCE_LISTS = st.lists(
    st.builds(
        create_instance, st.integers(0, 30), st.sampled_from("ab"), st.sampled_from([0.5, 1]), st.integers(15, 20)
    ),
    max_size=5,
)


@given(INSTANCE_LISTS, INSTANCE_LISTS, st.sampled_from([matches_by_distance, matches_by_iou]), st.data())
def test_match_detections_is_independent_of_order(targets, contacts, rule, data):
    targets = [replace(target, score=1.0) for target in targets]
    shuffled = data.draw(st.permutations(targets)), data.draw(st.permutations(contacts))
    assert get_matches(*shuffled, rule) == get_matches(targets, contacts, rule)


@pytest.mark.parametrize(("file_pixel_m", "setting_pixel_m"), [(0.1, None), (None, 0.1)])
def test_chip_pixel_size_includes_resize(file_pixel_m, setting_pixel_m):
    dataset = read_files({"a.png": create_speckle(0, (192, 160)), "a.txt": YOLO_ROW})  # a 40 x 40 px box
    inspect_scenes(dataset.scenes, False)
    dataset.scenes[0].metres_per_px = file_pixel_m
    save_dataset(write_chips(dataset, Path("chips"), 32, 20))
    sampler = SceneSampler(open_dataset(Path("chips")).scenes, PreprocessingConfig(1.0))
    assert sampler.get_pixel_m(setting_pixel_m) == pytest.approx(0.2)


def test_study_results_include_metrics_that_first_mix_lacks():
    step = SimpleNamespace(settings={"detector.network": "small"})
    rows = [
        (
            SimpleNamespace(name=name, seed=0, table="", step=step),
            {"scores": {"metrics": metrics, "threshold": 0.5}, "steps": 1, "run_id": ""},
        )
        for name, metrics in (("site", {"aupc": 1}), ("real", {"aupc": 1, "false_alarms_per_km2": 7}))
    ]
    _write_csv(Path("results.csv"), rows)
    with Path("results.csv").open() as file:
        assert [row["false_alarms_per_km2"] for row in csv.DictReader(file)] == ["", "7"]
