"""Registered versions as MLflow models, their aliases, and the diffusers export."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import mlflow
import numpy as np
import pandas
import pytest
import torch
from diffusers import DiffusionPipeline
from processes import DDIM_CONFIG
from servers import post_json, run_model_server

import syn2real
from syn2real.datasets.images import read_grayscale, write_png
from syn2real.errors import InputError
from syn2real.tracking.ranking import find_reason_to_keep
from syn2real.tracking.registry import load_checkpoint
from syn2real.tracking.store import create_client, get_tracking_uri

UNET = {"network": "unet", "image_px": 32, "channels": [8], "name": "unet"}


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])  # loading a model appends its code


@pytest.fixture
def copied_store(smoke_run_working_directory):
    """A copy of the smoke run's store. MLflow cannot load a model from the original's path, which contains %20."""
    shutil.copytree(smoke_run_working_directory / "mlruns", "mlruns")
    create_client()  # repairs its paths
    return smoke_run_working_directory / "first"


def load_pyfunc(uri):
    create_client()  # sets the tracking URI
    return mlflow.pyfunc.load_model(uri)


def assert_same_contacts(table, csv_path):
    expected = pandas.read_csv(csv_path)
    assert list(table.columns) == list(expected.columns) and len(expected) > 3
    assert table["class"].tolist() == expected["class"].tolist()
    columns = ["score", "x_min", "y_min", "x_max", "y_max", "sightings"]
    assert table[columns].to_numpy() == pytest.approx(expected[columns].to_numpy(), abs=0.006)
    assert table["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), abs=1e-6)


def test_detector_gives_the_contacts_of_predict(copied_store, tmp_path):
    path, model = copied_store / "dataset/images/simulated_00000.png", load_pyfunc("models:/detector@best")
    expected, image = syn2real.predict(path, "models:/detector@best", tmp_path / "a", 0.01), read_grayscale(path)
    for pixels in (image, np.dstack([image] * 3)):
        assert_same_contacts(model.predict(pixels, {"min_score": 0.01}), expected)
    default = pandas.read_csv(syn2real.predict(path, "models:/detector@best", tmp_path / "b"))
    assert model.predict(image).shape == default.shape
    for invalid in (image / 255, image[None], image.astype(int) + 256):
        with pytest.raises(InputError, match="expected integers from 0 to 255"):
            model.predict(invalid)


def test_served_detector_gives_the_contacts_of_predict(copied_store, tmp_path):
    image = read_grayscale(copied_store / "dataset/images/simulated_00000.png")[:128]
    write_png(tmp_path / "scene.png", image)
    with run_model_server("models:/detector@best", get_tracking_uri()) as url:
        expected = syn2real.predict(tmp_path / "scene.png", "models:/detector@best", tmp_path / "a", 0.01)
        response = post_json(f"{url}/invocations", {"inputs": image.tolist(), "params": {"min_score": 0.01}})
    assert_same_contacts(pandas.DataFrame(response["predictions"]), expected)


def test_model_is_described_and_contains_no_pickle(copied_store, tmp_path):
    version = create_client().get_model_version_by_alias("detector", "best")
    scores = load_checkpoint("models:/detector@best", None).metadata.scores["validation"]["metrics"]
    assert version.tags["validation/box_ap50"] == f"{scores['box_ap50']:.4g}"
    assert version.description.startswith("dense detector of cone, cylinder. Data: simulated + ")
    directory = Path(mlflow.artifacts.download_artifacts(version.source, dst_path=tmp_path))
    assert not list(directory.rglob("*.pkl")) and json.loads((directory / "serving_input_example.json").read_text())
    requirements = (directory / "requirements.txt").read_text()
    assert f"torch=={torch.__version__.partition('+')[0]}" in requirements and "syn2real" not in requirements
    # Without the package installed, the copy in the model is imported.
    script = f"""
import sys
sys.path = [path for path in sys.path if path != {str(Path(syn2real.__file__).parents[1])!r}]
sys.modules |= dict.fromkeys(["onnx", "onnxruntime"])
import mlflow
model = mlflow.pyfunc.load_model({str(directory)!r})
print(len(model.predict(model.input_example).columns), sys.modules["syn2real"].__file__)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == f"13 {directory}/artifacts/code.zip/syn2real/__init__.py"


def create_generators(seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def test_inpainting_model_gives_the_same_pixels_in_mlflow_and_diffusers(copied_store, tmp_path):
    model = load_pyfunc("models:/generator@best")
    example = model.input_example
    expected = model.predict(example)
    assert expected.shape == example["patches"].shape and 20 < (expected != example["patches"]).sum() < 400
    directory = syn2real.export("models:/generator@best", tmp_path / "export")
    pipeline = DiffusionPipeline.from_pretrained(directory, trust_remote_code=True)
    seeds = example.pop("seeds").tolist()
    assert np.array_equal(np.stack(pipeline(generator=create_generators(seeds), **example).images), expected)


@pytest.mark.usefixtures("fast_evaluation")
def test_unconditional_model_gives_the_same_pixels_in_mlflow_and_diffusers(chips, run_expecting_error):
    path = syn2real.train(DDIM_CONFIG, chips, preset="smoke", overrides={"generator": UNET})
    expected = syn2real.load_model(path).sample([3, 7])
    assert np.array_equal(load_pyfunc("models:/unet@best").predict(np.array([3, 7])), expected)
    pipeline = DiffusionPipeline.from_pretrained(syn2real.export(path, "export"), trust_remote_code=True)
    assert np.array_equal(np.stack(pipeline(2, create_generators([3, 7])).images), expected)
    assert "a generator as diffusers" in run_expecting_error("export", path, "--out", "other", "--format", "onnx")


@pytest.mark.usefixtures("fast_evaluation")
def test_best_moves_only_to_a_better_model_and_never_to_a_smoke_model(chips, capsys):
    def train(steps, smoke):
        overrides = {"generator": UNET | {"steps": steps}, "smoke": smoke}
        syn2real.train(DDIM_CONFIG, chips, preset="smoke", overrides=overrides)
        return {alias: int(number) for alias, number in create_client().get_registered_model("unet").aliases.items()}

    assert train(2, smoke=True) == {"best": 1, "last": 1}
    assert train(6, smoke=False) == {"best": 2, "last": 2}
    assert train(1, smoke=False) == {"best": 2, "last": 3}
    assert "Alias best stays on version 2, which has validation loss" in capsys.readouterr().out
    assert train(20, smoke=True) == {"best": 2, "last": 3}
    assert train(15, smoke=False) == {"best": 5, "last": 5}


@pytest.mark.parametrize(
    ("box_ap", "changes", "expected_reason"),
    [
        (0.6, {}, None),
        (0.6, {"dataset_fingerprint": "more training data"}, None),
        (0.6, {"validation_fingerprint": ""}, None),
        (0.5, {}, "has validation box_ap 0.5, against 0.5"),
        (0.0, {}, "has validation box_ap 0.5, against 0"),
        (0.9, {"dataset_fingerprint": "x", "validation_fingerprint": "y"}, "has no comparable validation score"),
        (0.9, {"scores": {}}, "has no comparable validation score"),
    ],
)
def test_detectors_are_ranked_on_equal_validation_data(smoke_run_directory, box_ap, changes, expected_reason):
    checkpoint = load_checkpoint(smoke_run_directory / "detector.ckpt", None)

    def create_version(score, **fields):
        scores = {"validation": {"metrics": {"box_ap": score}}, "test": {"metrics": {"box_ap": 1 - score}}}
        fields = {"scores": scores, "other_settings": {}} | fields
        return replace(checkpoint, metadata=replace(checkpoint.metadata, **fields))

    assert find_reason_to_keep("best", create_version(0.5), create_version(box_ap, **changes)) == expected_reason
