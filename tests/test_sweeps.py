"""Sweeps, and the comparison of a study's arms."""

import re
from pathlib import Path

import pandas
import pytest

import syn2real
from syn2real.studies.planner import Planner
from syn2real.studies.spec import read_spec


def write_study(text):
    (path := Path("study.yaml")).write_text(f"data: simulated\npreset: smoke\nmixes: [real]\n{text}")
    return path


def test_sweep_crosses_its_lists_with_every_arm():
    text = "arms: {few: {dataset.train_objects: 5}, all: {}}\n"
    path = write_study(text + "sweep: {detector: {weight_decay: [0.05, 0]}, augmentation.max_zoom: [1.35, 2]}")
    spec = read_spec(path)
    few, *_, last = spec.arms
    first_of_all = "all, detector.weight_decay 0.05, augmentation.max_zoom 1.35"
    assert (len(spec.arms), last) == (8, "all, detector.weight_decay 0, augmentation.max_zoom 2")
    assert (spec.get_baseline_arm(last), spec.get_baseline_arm(first_of_all)) == (first_of_all, few)
    rows = Planner(spec, path, "smoke", {}).build_plan().detectors
    assert len({row.step.key for row in rows}) == 24
    assert (rows[-1].step.settings["detector.weight_decay"], rows[-1].step.settings["augmentation.max_zoom"]) == (0, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sweep: {detector.steps: 5}", "must be a list of two or more distinct values"),
        ("sweep: {detector.steps: [5, 5]}", "must be a list of two or more distinct values"),
        ("sweep: {detector.stops: [5, 6]}", "there is no setting called detector.stops"),
        ("sweep: {detector.steps: [5, 6]}\narms: {a: {detector: {steps: 7}}}", "is also set by an arm"),
        ("sweep: {detector.batch_size: [5, 6]}", "would give every arm"),
        ("sweep: {" + ", ".join(f"s{index}: [0, 1]" for index in range(40)) + "}", "and the limit is 2000"),
    ],
)
def test_invalid_sweep_gives_one_line(run_expecting_error, text, message):
    assert message in run_expecting_error("study", write_study(text), "--out", "out", "--detector.batch_size", 2)


@pytest.mark.usefixtures("fast_evaluation")
def test_arms_are_compared_with_paired_gains(chips):
    path = write_study(
        "seeds: [0]\njudge_by: pooled_ap50\nsettings: {detector: {backbone: test_resnet, steps: 40}}\n"
        "sweep: {detector.learning_rate: [0.000001, 0.005]}"
    )
    report = syn2real.study(path, "out", data=chips).read_text()
    low, high = pandas.read_csv("out/results.csv")["pooled_ap50"]
    cells = re.findall(r"<td[^>]*>([^<]*)", report.partition('class="arm-verdicts"')[2])
    assert cells[:4] == ["detector.learning_rate 0.005", "detector.learning_rate 1e-06", "real", "cannot tell"]
    assert high - low > 0.005 and float(cells[4]) == pytest.approx(high - low, abs=0.001)
