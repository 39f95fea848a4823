"""The dense detector, training with no labels, and the threshold of a survey."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from processes import EXPERIMENTS

import syn2real
from syn2real.datasets.images import write_png
from syn2real.errors import InputError
from syn2real.inference.threshold import MAX_THRESHOLD, MIN_THRESHOLD, choose_threshold
from syn2real.models import MaskRCNN
from syn2real.models.dense import DenseMaskRCNN, DenseTargets
from syn2real.sonar.simulator import simulate_scene
from syn2real.tracking.registry import load_checkpoint
from syn2real.tracking.store import create_client
from syn2real.visualization.html import to_data_uri

pytestmark = pytest.mark.usefixtures("fast_evaluation")

TINY = {"detector.backbone": "test_resnet", "detector.steps": 1}


def write_site(count=2):
    for index in range(count):
        write_png(Path(f"site/{index}.png"), simulate_scene(np.random.default_rng(index), 384, 128, 1).image)
    return Path("site")


def create_empty_targets(count, size):
    slots = torch.zeros(count, 1)
    masks, ignored = torch.zeros(count, 1, size, size), torch.zeros(count, size, size, dtype=torch.bool)
    return DenseTargets(torch.zeros(count, 1, 4), slots.long(), masks, slots + 1, ignored, torch.ones(count))


def test_dense_detector_learns_boxes_classes_and_masks():
    def sample_example(rng):
        chip, mask = np.full((48, 48), 100, np.uint8), np.zeros((1, 48, 48), np.uint8)
        (x, y), label = rng.integers(2, 28, 2), rng.integers(2)
        mask[0, y : y + 16, x : x + 16] = np.tri(16)
        chip[mask[0] == 1] = (0, 250)[label]
        boxes = torch.tensor([[x, y, x + 16, y + 16]], dtype=torch.float32)
        return chip, {"boxes": boxes, "labels": torch.tensor([label + 1]), "masks": torch.from_numpy(mask)}

    torch.manual_seed(0)
    rng, detector = np.random.default_rng(0), MaskRCNN(["dark", "bright"], backbone="test_resnet")
    optimizer = torch.optim.Adam(detector.parameters(), 2e-3)
    for _ in range(120):
        chips, targets = zip(*[sample_example(rng) for _ in range(6)], strict=True)
        optimizer.zero_grad()
        sum(detector([torch.tensor(chip)[None] / 255 for chip in chips], targets).values()).backward()
        optimizer.step()
    for chip, target in [sample_example(rng) for _ in range(4)]:
        (detection,) = detector.eval().predict_tile(chip, 0.5, with_masks=True)
        mask, expected = detection.mask.to_array((0, 0, 48, 48)), target["masks"][0].numpy() == 1
        assert detection.label == detector.classes[target["labels"] - 1]
        assert detection.box == pytest.approx(target["boxes"][0].tolist(), abs=2.5)
        assert (mask & expected).sum() / (mask | expected).sum() > 0.65  # the box itself would score 0.53


def test_confident_detection_in_a_site_is_not_trained_as_background():
    torch.manual_seed(0)
    network, images = DenseMaskRCNN("test_resnet", 1, 20, False), torch.rand(2, 1, 32, 32)
    network.heatmap[-1].bias.data[0] = 2
    labelled = create_empty_targets(2, 32)
    site = labelled._replace(max_background_scores=torch.full((2,), 0.4))
    labelled_losses, site_losses = (network.compute_losses(images, targets) for targets in (labelled, site))
    assert labelled_losses["heatmap"] > 1 and labelled_losses["object"] > 0.1
    assert site_losses["heatmap"] == site_losses["object"] == 0


def test_run_without_labels_says_that_no_real_object_was_scored(capsys):
    Path("targets.yaml").write_text("targets: [{name: drum, shape: cylinder, length: 1.8, width: 0.6}]")
    overrides = TINY | {"detector.targets_file": "targets.yaml"}
    path = syn2real.run(site=write_site(), out="out", preset="smoke", overrides=overrides)
    assert "assumed to be 60 m wide" in capsys.readouterr().out
    assert "No real object has been scored" in Path("out/report.html").read_text(encoding="utf-8")
    metadata, detector = load_checkpoint(path, "detector").metadata, syn2real.load_model(path)
    assert (metadata.scores, metadata.classes, len(metadata.site_scenes)) == ({}, ["drum"], 2)
    assert detector.preprocessing.swath_px * metadata.metres_per_px == pytest.approx(60)
    table = json.loads(Path("out/site/detectability.json").read_text())
    assert (table["objects"], table["count"]) == ("rendered", 30)
    assert 0.4 < table["by_length_m"][0]["low"] < table["by_length_m"][-1]["high"] < 3
    parent_run_id = create_client().get_run(metadata.run_id).data.tags["mlflow.parentRunId"]
    assert set(create_client().get_run(parent_run_id).data.metrics) == {
        "rendered/pd_at_threshold",
        "rendered/threshold",
    }
    assert len(syn2real.predict("site", path, "contacts", min_score=0).read_text().splitlines()) > 1
    with pytest.raises(InputError, match="was trained with no labels"):
        syn2real.train(EXPERIMENTS / "mask_rcnn.yaml", "simulated", resume=path)
    resumed = load_checkpoint(syn2real.train(EXPERIMENTS / "mask_rcnn.yaml", resume=path), "detector")
    assert (resumed.step, resumed.metadata.site_scenes) == (2 * metadata.planned_steps, metadata.site_scenes)


def test_run_without_labels_refuses_what_it_cannot_do(run_expecting_error):
    command = "run", "--out", "out", "--preset", "smoke"
    assert "needs labelled data, or an unlabelled survey" in run_expecting_error(*command)
    assert "only the dense detector" in run_expecting_error(*command, "--site", write_site(1), "--synthetic", 0)
    write_png(Path("one_side.png"), simulate_scene(np.random.default_rng(0)).image[:, 300:])
    assert "one_side.png: is not a two-sided waterfall" in run_expecting_error(*command, "--site", "one_side.png")


def test_control_has_equal_steps_and_no_synthetic_source():
    overrides = TINY | {"synthetic": None, "dataset.simulated_scenes": 6}
    path = syn2real.run("simulated", "out", preset="smoke", control=True, overrides=overrides)
    mixed, control = (load_checkpoint(path, "detector") for path in (path, "out/control/detector.ckpt"))
    assert mixed.metadata.settings == control.metadata.settings | {"detector.sources": ["rendered", "pasted"]}
    assert (control.metadata.settings["detector.sources"], control.step) == (None, mixed.step)
    assert not Path("out/generator").exists()
    assert "<th>control</th>" in Path("out/report.html").read_text(encoding="utf-8")


def test_study_compares_composited_sources_sites_and_no_labels():
    study = {
        "data": "simulated",
        "preset": "smoke",
        "seeds": [1],
        "vary_subsets": True,
        "settings": {
            "dataset": {"simulated_scenes": 8, "test": 0.25, "train_objects": 4},
            "detector": {"backbone": "test_resnet", "steps": 1},
        },
        "sources": {"rendered": {"make": "rendered"}, "pasted": {"make": "pasted"}},
        "mixes": ["real", "real+site+rendered+pasted", "own site+rendered"],
    }
    Path("study.yaml").write_text(yaml.safe_dump(study))
    syn2real.study("study.yaml", "out")
    assert not Path("out/label_curve.png").exists()  # there is only one arm
    with Path("out/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    real, mixed, unlabelled = (create_client().get_run(row["run_id"]).data.params for row in rows)
    assert {row["steps"] for row in rows} == {"1"}
    assert (real["detector.sources"], real["dataset.subset_seed"]) == ("None", "1")
    assert mixed["detector.sources"] == "['pasted', 'rendered']"
    assert (unlabelled["detector.use_real"], unlabelled["dataset.train_objects"]) == ("False", "None")


def test_study_writes_label_curve_only_if_arms_differ_only_in_train_objects():
    settings = TINY | {"dataset.simulated_scenes": 6, "dataset.test": 0.2}
    study = {"data": "simulated", "preset": "smoke", "seeds": [0], "settings": settings, "mixes": ["real"]}
    study["arms"] = {"few": {"dataset.train_objects": 2}, "all": {}}
    Path("study.yaml").write_text(yaml.safe_dump(study))
    report = syn2real.study("study.yaml", "out").read_text(encoding="utf-8")
    assert to_data_uri(Path("out/label_curve.png")) in report

    study["arms"]["all"] = {"detector.synthetic_share": 0.9}  # changes no step key, so nothing is retrained
    Path("study.yaml").write_text(yaml.safe_dump(study))
    syn2real.study("study.yaml", "out")
    assert not Path("out/label_curve.png").exists()


def test_repeating_a_job_keeps_its_network():
    options, overrides = {"preset": "smoke", "out": "out"}, TINY | {"dataset.simulated_scenes": 4}
    syn2real.train(EXPERIMENTS / "mask_rcnn.yaml", overrides=overrides | {"detector.network": "small"}, **options)
    path = syn2real.train(EXPERIMENTS / "mask_rcnn.yaml", overrides=overrides, **options)
    assert syn2real.load_model(path).architecture == "small"


@given(st.lists(st.floats(0, 1), max_size=60), st.floats(0, 1e5))
def test_threshold_keeps_to_the_budget_unless_contacts_are_confident(scores, area_m2):
    threshold, budget = choose_threshold(scores, area_m2, 1000), round(1000 * area_m2 / 1e6)
    kept_count = sum(score >= threshold for score in scores)
    assert MIN_THRESHOLD <= threshold <= MAX_THRESHOLD
    assert kept_count <= budget or threshold == MAX_THRESHOLD
    assert sum(score >= threshold - 2e-6 for score in scores) > budget or threshold == MIN_THRESHOLD
