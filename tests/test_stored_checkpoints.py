"""Files from earlier releases. Their large tensors repeat their first values, so that they compress well."""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch
from helpers import read_csv_rows
from processes import DDIM_CONFIG, EXPERIMENTS

import syn2real
from syn2real.cli import main
from syn2real.commands import train
from syn2real.config import flatten_mapping
from syn2real.datasets.images import read_grayscale
from syn2real.files import hash_value
from syn2real.structures.scenes import SceneCollection
from syn2real.tracking.registry import load_checkpoint
from syn2real.training.checkpoints import IMPLIED_SETTINGS

STORED_DIRECTORY = Path(__file__).parent / "stored"
FIRST_RELEASE_SETTINGS = flatten_mapping(
    {
        "experiment": "syn2real",
        "seed": 0,
        "synthetic": 1000,
        "dataset": {"validation": 0.2, "test": 0.0, "object_px": 20.0, "waterfall": None, "simulated_scenes": 160},
        "generator": {"name": "generator", "steps": 2000, "batch_size": 16, "learning_rate": 2e-3}
        | {"channels": [16, 32, 48], "sampler": "ddim", "ddim_steps": 10},
        "detector": {"name": "detector", "steps": 1400, "batch_size": 16, "learning_rate": 2e-3}
        | {"backbone": "resnet18.a1_in1k", "pretrained": True, "backbone_file": None}
        | {"synthetic_share": 0.33, "false_alarms_per_scene": 4.0},
    }
)
FIRST_RELEASE_PRESETS = {
    "cpu": {},
    "smoke": {"synthetic": 8, "dataset.simulated_scenes": 10}
    | {"generator.steps": 4, "generator.batch_size": 4, "generator.channels": [8, 16], "generator.ddim_steps": 2}
    | {"detector.steps": 4, "detector.batch_size": 4, "detector.pretrained": False},
    "gpu": {"synthetic": 4000, "detector.steps": 3000}
    | {"generator.steps": 4000, "generator.batch_size": 64, "generator.learning_rate": 1e-3}
    | {"generator.channels": [32, 64, 96], "generator.ddim_steps": 20},
}


def extract_checkpoint(kind, format_version=1):
    path = Path(f"{kind}.ckpt")
    path.write_bytes(lzma.decompress((STORED_DIRECTORY / f"{kind}-format-{format_version}.ckpt.xz").read_bytes()))
    return path


@pytest.mark.usefixtures("fast_evaluation")
@pytest.mark.parametrize(("format_version", "expected_sum"), [(1, 1_963_352), (5, 1_969_089)])
def test_stored_generator_reproduces_its_output_and_resumes(run_expecting_error, format_version, expected_sum):
    data, model = syn2real.prepare("simulated", "data", "smoke"), extract_checkpoint("generator", format_version)
    image = read_grayscale(syn2real.generate(model, data, "synthetic", count=1) / "images/synthetic_000000.png")
    assert image.sum() == pytest.approx(expected_sum, abs=300)
    overrides = {"generator.channels": [8], "generator.steps": 5}
    resumed_path = syn2real.train(DDIM_CONFIG, data, resume=model, preset="smoke", overrides=overrides)
    assert load_checkpoint(resumed_path, "generator").step == 5
    arguments = ["train", DDIM_CONFIG, "--data", data, "--resume", model, "--preset", "smoke"]
    arguments += ["--generator.channels", "[8]"]
    assert "network painter, not unet" in run_expecting_error(*arguments, "--generator.network", "unet")


@pytest.mark.parametrize(("format_version", "expected_score"), [(1, 0.6673), (2, 0.6823), (3, 0.6616), (4, 0.6616)])
def test_stored_detector_reproduces_its_best_contact(
    smoke_run_working_directory, monkeypatch, format_version, expected_score
):
    monkeypatch.setattr("syn2real.training.precision.has_bfloat16", lambda _: False)
    image_path = smoke_run_working_directory / "first/dataset/images/simulated_00000.png"
    model = extract_checkpoint("detector", format_version)
    best, *_ = read_csv_rows(syn2real.predict(image_path, model, "contacts", min_score=0))
    assert (best["class"], float(best["score"])) == ("cylinder", pytest.approx(expected_score, abs=0.001))


def test_format_5_dense_detector_reproduces_its_contacts(smoke_run_working_directory, monkeypatch):
    monkeypatch.setattr("syn2real.training.precision.has_bfloat16", lambda _: False)
    image_path = smoke_run_working_directory / "first/dataset/images/simulated_00000.png"
    model = extract_checkpoint("detector", 5)
    rows = read_csv_rows(syn2real.predict(image_path, model, "contacts", min_score=0))
    assert (syn2real.load_model(model).architecture, rows[0]["class"]) == ("dense", "cylinder")
    assert [float(row["score"]) for row in rows[:3]] == pytest.approx([0.31208, 0.30835, 0.30284], abs=5e-5)
    best, *_ = json.loads(Path("contacts/masks.json").read_text())
    assert best["bbox"] == pytest.approx([235.49, 243.86, 20.33, 12.14], abs=0.05)
    assert best["area"] == pytest.approx(175, abs=3)


@pytest.mark.usefixtures("fast_evaluation")
@pytest.mark.parametrize(
    ("format_version", "network", "trained_with"),
    [(3, "small", {}), (4, "small", {"look_once": True}), (5, "dense", {"sources": ["rendered", "pasted"]})],
)
def test_stored_detector_resumes_with_its_original_options(
    smoke_run_working_directory, format_version, network, trained_with
):
    data, model = smoke_run_working_directory / "first/dataset", extract_checkpoint("detector", format_version)
    overrides = {"detector": {"backbone": "test_resnet", "steps": 5} | trained_with}
    path = syn2real.train(EXPERIMENTS / "mask_rcnn.yaml", data, resume=model, preset="smoke", overrides=overrides)
    assert (load_checkpoint(path, "detector").step, syn2real.load_model(path).architecture) == (5, network)


@pytest.mark.usefixtures("fast_evaluation")
def test_format_2_detector_resumes_without_range_channel(smoke_run_working_directory, run_expecting_error):
    arguments = ["train", EXPERIMENTS / "mask_rcnn.yaml", "--data", smoke_run_working_directory / "first/dataset"]
    arguments += ["--resume", extract_checkpoint("detector", 2), "--out", "out", "--preset", "smoke"]
    arguments += ["--detector.backbone", "test_resnet", "--detector.steps", "5"]
    assert "detector.use_range False, not True" in run_expecting_error(*arguments, "--detector.use_range")
    assert main([*map(str, arguments)]) == 0
    assert load_checkpoint("out/detector.ckpt", "detector").step == 5


@pytest.mark.usefixtures("fast_evaluation")
def test_first_release_output_directory_is_reused_only_for_same_network(run_expecting_error):
    syn2real.train(DDIM_CONFIG, out="out", preset="smoke")
    manifest_path = Path("out/generator/.syn2real-train.json")
    manifest = json.loads(manifest_path.read_text())
    manifest_path.write_text(json.dumps({key: value for key, value in manifest.items() if key not in IMPLIED_SETTINGS}))
    arguments = ["train", DDIM_CONFIG, "--out", "out", "--preset", "smoke"]
    assert "different generator.network" in run_expecting_error(*arguments, "--generator.network", "unet")
    assert syn2real.train(DDIM_CONFIG, out="out", preset="smoke").exists()


@pytest.mark.parametrize("preset", FIRST_RELEASE_PRESETS)
def test_default_output_directory_name_matches_first_release(monkeypatch, preset):
    monkeypatch.setattr(
        train, "load_real_dataset", lambda sources, directory, settings: (SceneCollection([], []), settings)
    )
    monkeypatch.setattr(train, "_run_job", lambda job: job.output_directory)
    settings = FIRST_RELEASE_SETTINGS | FIRST_RELEASE_PRESETS[preset] | {"model": "generator"}
    digest = hash_value([settings, [str(Path("simulated").resolve())], None])
    assert len(settings) == 25
    assert syn2real.train(DDIM_CONFIG, preset=preset) == Path(f"runs/ddim-{digest[:8]}")


def test_stored_study_reruns_no_steps_and_reproduces_its_results(monkeypatch):
    shutil.unpack_archive(STORED_DIRECTORY / "study.tar.xz", filter="data")
    expected_rows = read_csv_rows("out/results.csv")
    Path("out/results.csv").unlink()
    monkeypatch.setattr("syn2real.studies.runner.STEP_HANDLERS", {})
    syn2real.study("study.yaml", "out")
    assert read_csv_rows("out/results.csv") == expected_rows


def test_newer_checkpoint_format_is_rejected(run_expecting_error):
    content = torch.load(extract_checkpoint("detector"), weights_only=True)
    content["syn2real"]["format"] = 6
    torch.save(content, "newer.ckpt")
    assert "format 6 is newer" in run_expecting_error("evaluate", "any", "--model", "newer.ckpt", "--out", "out")
