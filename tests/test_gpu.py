"""Short tests of every CUDA code path, with no download. `make test-gpu` runs only these. They need a GPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMOKE_STUDY, load_flat_weights, read_csv_rows
from processes import EXPERIMENTS

import syn2real
from syn2real.datasets.images import read_grayscale
from syn2real.structures.boxes import create_range_channel
from syn2real.tracking.registry import load_checkpoint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")


def test_run_trains_on_gpu_and_detector_matches_cpu():
    detector = syn2real.load_model(syn2real.run("simulated", "out", preset="smoke", overrides={"detector.steps": 150}))
    assert detector.device.type == "cuda"
    pixels = max((read_grayscale(path)[:, 240:] for path in Path("out/dataset/images").iterdir()), key=np.std)
    tile = np.dstack([pixels, create_range_channel((0, 1), pixels.shape)])
    on_gpu, on_cpu = detector.predict_tile(tile, 0, True)[0], detector.cpu().predict_tile(tile, 0, True)[0]
    assert on_gpu.score == pytest.approx(on_cpu.score, abs=0.04)


@pytest.mark.parametrize("experiment", ["dcgan", "paper_ddim"])
def test_generator_resumes_on_gpu_and_samples_match_cpu(experiment):
    config = EXPERIMENTS / f"{experiment}.yaml"
    first_path = syn2real.train(config, preset="smoke", overrides={"generator.steps": 2})
    resumed_path = syn2real.train(config, preset="smoke", resume=first_path, overrides={"generator.steps": 4})
    generator = syn2real.load_model(resumed_path)
    assert generator.device.type == "cuda"
    on_gpu, on_cpu = generator.sample([1, 2], "ddim", 4), generator.cpu().sample([1, 2], "ddim", 4)
    assert load_checkpoint(resumed_path, "generator").step == 4
    assert np.abs(on_gpu.astype(int) - on_cpu).mean() < 1


def test_paper_detector_trains_to_finite_weights():
    overrides = {"detector.steps": 4, "dataset.chip_px": 64}
    path = syn2real.train(EXPERIMENTS / "paper_mask_rcnn.yaml", preset="smoke", overrides=overrides)
    assert load_flat_weights(path).isfinite().all()


@pytest.mark.parametrize("experiment", ["ddim", "dcgan", "mask_rcnn"])
def test_model_trains_on_two_gpus(experiment):
    if torch.cuda.device_count() < 2:
        pytest.skip("fewer than two GPUs are available")
    config = EXPERIMENTS / f"{experiment}.yaml"
    path = syn2real.train(config, preset="smoke", overrides={"generator.steps": 4}, devices=2)
    assert load_checkpoint(path, None).step == 4


def test_parallel_study_jobs_share_gpus():
    syn2real.study(SMOKE_STUDY, "out", jobs=3, overrides={"generator.steps": 10})
    assert len(read_csv_rows("out/results.csv")) == 7
