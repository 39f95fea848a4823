"""Export to ONNX, and prediction in ONNX Runtime."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import read_csv_rows
from processes import EXPERIMENTS
from speedups import reduce_evaluation

import syn2real
from syn2real.commands import training_job
from syn2real.inference.onnx import OnnxDetector
from syn2real.sonar.simulator import simulate_scene
from syn2real.training import precision


@pytest.fixture(scope="module")
def onnx_path(smoke_run_working_directory):
    return syn2real.export(smoke_run_working_directory / "first/detector.ckpt", smoke_run_working_directory / "onnx")


@pytest.fixture(scope="module")
def paths_by_network(onnx_path, smoke_run_working_directory, tmp_path_factory):
    """The checkpoint and the ONNX file of each exportable network. Only `small` has a `detector.threshold`."""
    directory, data = tmp_path_factory.mktemp("small"), smoke_run_working_directory / "first/dataset"
    overrides = {"detector": {"network": "small", "backbone": "test_resnet", "threshold": 0.3}}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(training_job, "VALIDATION_COUNT", 1)
        reduce_evaluation(patch)
        path = syn2real.train(EXPERIMENTS / "mask_rcnn.yaml", data, out=directory, preset="smoke", overrides=overrides)
    return {
        "dense": (smoke_run_working_directory / "first/detector.ckpt", onnx_path),
        "small": (path, syn2real.export(path, directory / "onnx")),
    }


@pytest.mark.parametrize("network", ["dense", "small"])
@pytest.mark.parametrize(("height", "width"), [(90, 203), (250, 61), (5, 9)])
def test_onnx_detector_matches_torch_at_any_tile_size(paths_by_network, monkeypatch, network, height, width):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: False)
    pixels = simulate_scene(np.random.default_rng(5)).image[:height, -width:]
    tile = np.dstack([pixels, np.broadcast_to(np.linspace(1, 255, width).astype(np.uint8), pixels.shape)])
    checkpoint_path, onnx_path = paths_by_network[network]
    torch_detector, onnx_detector = syn2real.load_model(checkpoint_path), OnnxDetector(onnx_path)
    assert (torch_detector.architecture, torch_detector.uses_range) == (network, True)
    torch_detections, onnx_detections = (
        detector.predict_tile(tile, 0.01, True) for detector in (torch_detector, onnx_detector)
    )
    assert torch_detections
    assert len(onnx_detections) == len(torch_detections)
    for expected in torch_detections[:10]:
        actual = min(onnx_detections, key=lambda detection: np.abs(np.subtract(detection.box, expected.box)).sum())
        assert (*actual.box, actual.score) == pytest.approx((*expected.box, expected.score), abs=2e-3)
        assert actual.label == expected.label
        assert np.allclose(actual.mask.values, expected.mask.values, atol=1e-3)
    assert onnx_detector.predict_tile(tile, 1.0, True) == []


@pytest.mark.parametrize(
    ("network", "single_pass", "has_fixed_threshold"), [("dense", True, False), ("small", False, True)]
)
def test_export_preserves_single_pass_and_fixed_threshold(paths_by_network, network, single_pass, has_fixed_threshold):
    checkpoint_path, onnx_path = paths_by_network[network]
    detector = OnnxDetector(onnx_path)
    assert syn2real.load_model(checkpoint_path).single_pass == detector.single_pass == single_pass
    assert detector.metadata.has_fixed_threshold == has_fixed_threshold


def test_format_1_file_uses_tta_and_its_stored_threshold(onnx_path):
    model = onnx.load(onnx_path)
    (stored,) = (json.loads(entry.value) for entry in model.metadata_props if entry.key == "syn2real")
    del stored["looks_once"], stored["has_fixed_threshold"]
    onnx.helper.set_model_props(model, {"syn2real": json.dumps(stored | {"format": 1})})
    onnx.save(model, "format_1.onnx")
    detector = OnnxDetector(Path("format_1.onnx"))
    assert detector.single_pass is False
    assert detector.metadata == replace(OnnxDetector(onnx_path).metadata, has_fixed_threshold=True)


def test_predict_accepts_onnx_file_and_rejects_truncated_one(onnx_path, write_yolo_dataset, run_expecting_error):
    directory = write_yolo_dataset(count=1)
    assert read_csv_rows(syn2real.predict(directory, onnx_path, "out", 0.01))
    Path("truncated.onnx").write_bytes(onnx_path.read_bytes()[:999])
    error_line = run_expecting_error("predict", directory, "--model", "truncated.onnx", "--out", "other")
    assert "truncated.onnx: not a detector" in error_line
