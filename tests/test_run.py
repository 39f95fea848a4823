"""The `run` command end to end, the experiment files, and `predict` and `evaluate` on a run's results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load_flat_weights, read_csv_rows
from processes import EXPERIMENTS
from pycocotools.coco import COCO

import syn2real
from syn2real.cli import main
from syn2real.commands import train_detector
from syn2real.datasets.storage import open_dataset
from syn2real.files import hash_file
from syn2real.tracking.registry import load_checkpoint
from syn2real.training.fit import FitTask

TINY_OVERRIDES = {"detector.backbone": "test_resnet", "generator.channels": [8]}
# Experiment file -> the kind, network and registered name of each model that it trains.
EXPECTED_MODELS = {
    "dcgan": [("generator", "dcgan", "dcgan")],
    "ddim": [("generator", "painter", "generator")],
    "ddpm": [("generator", "painter", "generator-ddpm")],
    "demo": [("generator", "painter", "demo-generator"), ("detector", "dense", "demo-detector")],
    "mask_rcnn": [("detector", "dense", "detector")],
    "paper_ddim": [("generator", "unet", "unet")],
    "paper_ddpm": [("generator", "unet", "unet-ddpm")],
    "paper_mask_rcnn": [("detector", "resnet50_fpn", "paper-detector")],
}


def test_run_registers_detector_and_writes_report(smoke_run_directory):
    registered, saved = map(load_flat_weights, ("models:/detector@best", smoke_run_directory / "detector.ckpt"))
    assert torch.equal(registered, saved)
    report = (smoke_run_directory / "report.html").read_text(encoding="utf-8")
    assert report.count("data:image/png") == 5
    assert "Training chips" in report
    assert "8 synthetic images" in report


def test_repeated_run_preserves_checkpoint_and_model_version(smoke_run_directory, capsys):
    original_digest = hash_file(smoke_run_directory / "detector.ckpt")
    syn2real.run("simulated", "first", preset="smoke")
    assert hash_file(smoke_run_directory / "detector.ckpt") == original_digest
    assert "models:/detector/1," in capsys.readouterr().out


@pytest.mark.usefixtures("fast_evaluation")
def test_interrupted_run_resumes_to_identical_weights(smoke_run_working_directory, interrupt_at_step_2, capsys):
    arguments = ["run", "simulated", "--out", "resumed", "--preset", "smoke"]
    assert [main(arguments) for _ in range(3)] == [130, 130, 0]
    assert capsys.readouterr().out.count("from step 2") == 2
    for kind in ("generator", "detector"):
        expected = load_flat_weights(smoke_run_working_directory / f"first/{kind}.ckpt")
        assert torch.equal(load_flat_weights(f"resumed/{kind}.ckpt"), expected)


@pytest.mark.usefixtures("fast_evaluation")
def test_run_without_synthetic_data_differs_only_in_training_data(smoke_run_working_directory):
    control = load_checkpoint(syn2real.run("simulated", "control", synthetic=0, preset="smoke"), "detector")
    mixed = load_checkpoint(smoke_run_working_directory / "first/detector.ckpt", "detector")
    assert not Path("control/generator.ckpt").exists()
    assert (control.step, control.metadata.settings["detector.sources"]) == (mixed.step, None)
    assert mixed.metadata.settings == control.metadata.settings | {"detector.sources": ["rendered", "pasted"]}
    assert not torch.equal(load_flat_weights(control.name), load_flat_weights(mixed.name))


@pytest.mark.usefixtures("fast_evaluation")
def test_adding_control_to_finished_run_preserves_detector(smoke_run_working_directory):
    output_directory = shutil.copytree(smoke_run_working_directory / "first", Path("first"))
    original_digest = hash_file(output_directory / "detector.ckpt")
    assert "No real-only control" in (output_directory / "report.html").read_text(encoding="utf-8")
    assert main(["run", "simulated", "--out", "first", "--preset", "smoke", "--control", "true"]) == 0
    control = load_checkpoint("models:/detector-control@best", "detector")
    assert (control.step, control.metadata.mix_fingerprints) == (4, [])
    assert hash_file(output_directory / "detector.ckpt") == original_digest
    assert "<th>control</th>" in (output_directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("fast_evaluation")
def test_seed_changes_weights_but_not_splits():
    options = {"synthetic": 0, "preset": "smoke", "overrides": TINY_OVERRIDES}
    paths = [syn2real.run("simulated", f"seed_{seed}", seed=seed, **options) for seed in (1, 2)]
    assert len({load_checkpoint(path, "detector").metadata.dataset_fingerprint for path in paths}) == 1
    assert not torch.equal(*map(load_flat_weights, paths))
    assert torch.equal(load_flat_weights("models:/detector@best"), load_flat_weights(paths[1]))


def crop_first_object(pixels, masks):
    ys, xs = np.nonzero(masks[0])
    return pixels[max(0, ys.min() - 8) : ys.max() + 8, max(0, xs.min() - 8) : xs.max() + 8]


@pytest.mark.parametrize(
    "transform",
    [lambda pixels, _: pixels[:, 192:], lambda pixels, _: np.rot90(pixels[:, 192:]), crop_first_object],
    ids=["single-sided", "vertical range", "chips"],
)
@pytest.mark.usefixtures("fast_evaluation")
def test_run_supports_images_that_are_not_waterfalls(write_yolo_dataset, transform, capsys):
    directory = write_yolo_dataset(transform=transform)
    (directory / "classes.txt").write_text("<b>cone\n=1+1")
    model = syn2real.run(directory, "out", preset="smoke", overrides=TINY_OVERRIDES)
    assert not any(scene.is_waterfall for scene in open_dataset(Path("out/dataset")).scenes)
    synthetic_scenes = open_dataset(Path("out/synthetic")).scenes
    assert sum(instance.is_synthetic for scene in synthetic_scenes for instance in scene.instances) == 8
    assert "against model-labelled masks" in capsys.readouterr().out
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert "against model-labelled masks" in report
    assert "&lt;b&gt;cone" in report

    # A detector with 4 steps of training may predict only one class, so each class is forced in turn.
    checkpoint = load_checkpoint(model, "detector")
    class_biases = checkpoint.content["state_dict"]["network.box_predictor.bias"]
    for name, escaped_name in (("<b>cone", "<b>cone"), ("=1+1", "'=1+1")):
        class_biases[:] = torch.tensor([0 if other == name else -100 for other in checkpoint.metadata.classes])
        checkpoint.write(Path("forced.ckpt"))
        contacts_path = syn2real.predict(directory / "0.png", "forced.ckpt", f"contacts {name}", min_score=0)
        assert {row["class"] for row in read_csv_rows(contacts_path)} == {escaped_name}


@pytest.mark.parametrize("path", sorted(EXPERIMENTS.glob("*.yaml")), ids=lambda path: path.stem)
@pytest.mark.usefixtures("fast_evaluation")
def test_experiment_file_trains_and_registers_its_models(path, monkeypatch):
    initial_parameters, original_call = {}, FitTask.__call__

    def record_parameters_then_fit(task, *args):
        parameters = {name: value.detach().cpu().clone() for name, value in task.module.named_parameters()}
        initial_parameters[task.metadata.kind] = parameters
        original_call(task, *args)

    monkeypatch.setattr(FitTask, "__call__", record_parameters_then_fit)
    options = ["--preset", "smoke", "--out", "out", "--generator.steps", "1", "--detector.steps", "1"]
    options += ["--generator.channels", "[8]", "--generator.image_px", "32", "--detector.backbone", "test_resnet"]
    options += ["--dataset.simulated_scenes", "5"]
    if path.stem == "paper_mask_rcnn":  # its network is large, and upscales each chip
        options += ["--dataset.chip_px", "32", "--dataset.object_px", "10", "--detector.batch_size", "1"]
    if path.stem == "demo":
        assert main(["run", "simulated", "--synthetic", "2", "--config", str(path), *options]) == 0
    else:
        assert main(["train", str(path), "--quality.monitored_samples", "2", *options]) == 0

    expected_models = EXPECTED_MODELS[path.stem]
    assert {file.stem for file in Path("out").glob("*.ckpt")} == {kind for kind, _, _ in expected_models}
    for kind, network, model_name in expected_models:
        checkpoint = load_checkpoint(f"models:/{model_name}@best", None)
        assert (checkpoint.metadata.kind, checkpoint.metadata.settings[f"{kind}.network"]) == (kind, network)
        assert (checkpoint.step, checkpoint.id) == (1, load_checkpoint(f"out/{kind}.ckpt", kind).id)
        weights = checkpoint.content["state_dict"]
        assert all(value.isfinite().all() for value in weights.values())
        is_changed = [not torch.equal(weights[name], value) for name, value in initial_parameters[kind].items()]
        assert np.mean(is_changed) > 0.5  # frozen layers and layers with no gradient are unchanged


@pytest.mark.usefixtures("fast_evaluation")
def test_predict_writes_contacts_masks_and_overlays(smoke_run_directory, tmp_path):
    image_path, input_directory = min((smoke_run_directory / "dataset/images").iterdir()), tmp_path / "images"
    for name in ("a/x.png", "b/x.png", "=2+2.png"):
        (input_directory / name).parent.mkdir(exist_ok=True, parents=True)
        shutil.copy(image_path, input_directory / name)
    output_directory = input_directory / "contacts"
    for _ in range(2):  # the second call must not read the first call's overlays as inputs
        rows = read_csv_rows(syn2real.predict(input_directory, "models:/detector@best", output_directory, min_score=0))
    assert list(rows[0])[:7] == ["image", "class", "score", "x_min", "y_min", "x_max", "y_max"]
    assert {row["image"] for row in rows} == {"a/x.png", "b/x.png", "./=2+2.png"}
    assert all(0 <= float(row["x_min"]) < float(row["x_max"]) <= 512 for row in rows)
    assert len(COCO(output_directory / "images.json").loadRes(str(output_directory / "masks.json")).anns) == len(rows)
    assert len(list((output_directory / "pictures").rglob("*.png"))) == 3

    model = smoke_run_directory / "detector.ckpt"
    contacts_path = syn2real.predict(input_directory, model, tmp_path / "contacts_only", 0, contacts_only=True)
    assert read_csv_rows(contacts_path) == rows
    assert {path.name for path in contacts_path.parent.glob("[!.]*")} == {"contacts.csv", "files.csv"}


@pytest.mark.usefixtures("fast_evaluation")
def test_validation_threshold_meets_false_alarm_rate_and_matches_evaluate(smoke_run_working_directory, monkeypatch):
    monkeypatch.setattr(train_detector, "MIN_THRESHOLD", 0.01)  # after 4 steps, every score is about 0.04
    data = smoke_run_working_directory / "first/dataset"
    model = syn2real.train(EXPERIMENTS / "mask_rcnn.yaml", data, out="out", preset="smoke", overrides=TINY_OVERRIDES)
    scenes, threshold = open_dataset(data).get_split("validation"), load_checkpoint(model, "detector").threshold
    rows = read_csv_rows(syn2real.predict([scene.path for scene in scenes], model, "contacts", threshold))
    metrics = syn2real.evaluate(data, model, "scores")
    assert metrics == json.loads(Path("out/detector/scores.json").read_text())["validation"]["metrics"]
    assert 0 < metrics["false_alarms_at_threshold"] <= 4
    true_positive_count = metrics["pd_at_threshold"] * sum(len(scene.instances) for scene in scenes)
    assert len(rows) == pytest.approx(true_positive_count + metrics["false_alarms_at_threshold"] * len(scenes))


@pytest.mark.usefixtures("fast_evaluation")
def test_prepared_dataset_settings_are_stored_in_checkpoint(run_expecting_error):
    syn2real.prepare("simulated", "data", "smoke", overrides={"dataset": {"waterfall": False, "test": 0.2}})
    model = syn2real.run("data", "out", synthetic=0, preset="smoke", overrides=TINY_OVERRIDES)
    metadata = load_checkpoint(model, "detector").metadata
    assert (metadata.settings["dataset.waterfall"], list(metadata.scores)) == (False, ["validation", "test"])
    error_line = run_expecting_error("run", "data", "--out", "other", "--dataset.test", 0.1)
    assert "prepared with dataset.test 0.2" in error_line
