"""Invalid data, options and checkpoints produce a one-line error and leave existing files intact."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import SideEffectPickle

import syn2real
from syn2real.files import lock_output_directory

MASK_RCNN_CONFIG = Path(__file__).parents[1] / "experiments/mask_rcnn.yaml"
SMOKE_ARGUMENTS = ("--out", "out", "--preset", "smoke")


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:2000])


@pytest.mark.parametrize(
    ("corrupt_dataset", "expected"),
    [
        (shutil.rmtree, "labelled: no such file or directory"),
        (lambda directory: truncate_file(directory / "2.png"), "2.png: cannot read the image"),
        (lambda directory: (directory / "2.png").write_text("text"), "2.png: cannot read the image"),
        (lambda directory: (directory / "3.txt").write_text("0 0.5 0. 5 0.1 0.1"), "3.txt, line 1"),
        (lambda directory: [path.write_text("") for path in directory.glob("*.txt")], "labelled: no objects"),
        (lambda directory: [path.write_text("") for path in directory.glob("[1-9].txt")], "each need objects"),
    ],
)
def test_run_rejects_invalid_data_before_training_and_allows_retry(
    write_yolo_dataset, run_expecting_error, corrupt_dataset, expected
):
    corrupt_dataset(write_yolo_dataset())
    assert expected in run_expecting_error("run", "labelled", *SMOKE_ARGUMENTS)
    assert not Path("mlruns").exists()
    assert (syn2real.prepare(write_yolo_dataset(), "out/dataset", preset="smoke") / "annotations.json").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--epochs", "3"], "--epochs"),
        (["--detector.step", "3"], "--detector.step"),
        (["--detector.steps", "many"], "detector.steps"),
        (["--detector.steps", "0"], "detector.steps must be greater than or equal to 1"),
        (["--synthetic", "-1"], "synthetic must be"),
        (["--generator.channels", "[7]"], "multiples of 8"),
        (["--detector.backbone", "resnet19"], "no model called resnet19"),
        (["--detector.backbone_file", "missing.pth"], "missing.pth: no such"),
        (["--config", "missing.yaml"], "missing.yaml: No such file"),
        (["--config", "typo.yaml"], "typo.yaml: there is no setting called detector.stpes"),
    ],
)
def test_run_rejects_invalid_options(run_expecting_error, arguments, expected):
    Path("typo.yaml").write_text("detector: {stpes: 3}")
    assert expected in run_expecting_error("run", "simulated", *SMOKE_ARGUMENTS, *arguments)
    assert not Path("mlruns").exists()


def test_run_reports_unavailable_weights_before_training(tmp_path):
    # A subprocess, since huggingface_hub reads these variables on import and libraries log to the real stderr.
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "syn2real", "run", "simulated", *SMOKE_ARGUMENTS, "--detector.pretrained", "true"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    (line,) = process.stderr.splitlines()
    assert (process.returncode, Path("mlruns").exists()) == (2, False)
    assert "timm/convnext_atto.d2_in1k: cannot get the weights" in line


def test_predict_rejects_invalid_checkpoints(smoke_run_directory, run_expecting_error, tmp_path):
    torch.save({"syn2real": SideEffectPickle()}, tmp_path / "code.ckpt")
    truncate_file(shutil.copy(smoke_run_directory / "detector.ckpt", tmp_path / "truncated.ckpt"))
    expected_errors = {
        smoke_run_directory / "generator.ckpt": "generator.ckpt: is a generator, and a detector is needed",
        "models:/generator@best": "models:/generator@best: is a generator",
        "models:/detector@worst": "models:/detector@worst",
        "models:/detector": "expected models:/NAME@ALIAS",
        smoke_run_directory / "detector/last.ckpt": "has no threshold",
        tmp_path / "code.ckpt": "not a syn2real checkpoint",
        tmp_path / "truncated.ckpt": "damaged",
        tmp_path / "missing.ckpt": "no such checkpoint",
    }
    for model, expected in expected_errors.items():
        assert expected in run_expecting_error(
            "predict", smoke_run_directory / "dataset", "--model", model, "--out", tmp_path / "out"
        )
    assert not Path("ran").exists()


def test_predict_writes_other_results_if_one_image_is_corrupt(
    smoke_run_directory, write_yolo_dataset, run_expecting_error, tmp_path
):
    directory = write_yolo_dataset(count=2)
    truncate_file(directory / "0.png")
    options = ["--model", smoke_run_directory / "detector.ckpt", "--out", tmp_path / "out", "--min_score", 0]
    assert "0.png: cannot read" in run_expecting_error("predict", directory, *options)
    assert "1.png," in (tmp_path / "out/contacts.csv").read_text()


def test_commands_reject_data_leakage(smoke_run_working_directory, write_yolo_dataset, run_expecting_error):
    run_directory = smoke_run_working_directory / "first"
    shutil.copytree(run_directory / "dataset", "swapped")
    document = json.loads(Path("swapped/annotations.json").read_text())
    for image in document["images"]:
        image["split"] = "train" if image["split"] == "validation" else "validation"
    Path("swapped/annotations.json").write_text(json.dumps(document))
    train_command = ("train", MASK_RCNN_CONFIG, "--mix", run_directory / "synthetic", *SMOKE_ARGUMENTS)
    assert "would leak simulated_" in run_expecting_error(*train_command, "--data", "swapped")
    assert "might leak" in run_expecting_error(*train_command, "--data", write_yolo_dataset())
    assert "would leak" in run_expecting_error(
        "generate", "--model", run_directory / "generator.ckpt", "--data", "swapped", "--out", "g"
    )
    assert "is synthetic" in run_expecting_error(
        "run", run_directory / "synthetic", run_directory / "dataset", "--out", "both", "--preset", "smoke"
    )
    assert "not a dataset made by" in run_expecting_error(
        "train", MASK_RCNN_CONFIG, "--mix", "swapped", *SMOKE_ARGUMENTS
    )
    assert "trained on this seabed" in run_expecting_error(
        "evaluate", "swapped", "--model", run_directory / "detector.ckpt", "--out", "e"
    )
    assert not Path("mlruns").exists()


def test_commands_do_not_overwrite_existing_outputs(smoke_run_directory, run_expecting_error, tmp_path):
    assert "different seed" in run_expecting_error(
        "run", "simulated", "--out", smoke_run_directory, "--preset", "smoke", "--seed", 1
    )
    (tmp_path / "contacts.csv").write_text("user data")
    predict_command = (
        "predict",
        smoke_run_directory / "dataset",
        "--model",
        smoke_run_directory / "detector.ckpt",
        "--out",
    )
    assert "contacts.csv: already exists" in run_expecting_error(*predict_command, tmp_path)
    assert (tmp_path / "contacts.csv").read_text() == "user data"
    with lock_output_directory(tmp_path / "locked", "predict", {}, []):
        assert "another syn2real job" in run_expecting_error(*predict_command, tmp_path / "locked")
