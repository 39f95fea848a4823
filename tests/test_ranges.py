from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import syn2real
from syn2real.commands.generate import write_sample
from syn2real.datamodules import chips
from syn2real.datasets.images import read_grayscale, write_png
from syn2real.datasets.storage import open_dataset, save_dataset
from syn2real.inference.tiled import predict_image
from syn2real.models.detection_networks import normalize_local_contrast
from syn2real.models.generation import generate_copy_paste
from syn2real.structures.boxes import UNKNOWN_RANGE, create_range_channel
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene, SceneCollection
from syn2real.synthesis.backgrounds import write_backgrounds
from syn2real.transforms.preprocessing import PreprocessingConfig, SceneSampler


def create_range_ramp(width, height=120):
    """Return a waterfall whose pixels equal its range channel."""
    range_fraction = np.abs(2 * (np.arange(width) + 0.5) / width - 1)
    return np.tile(np.rint(1 + 254 * range_fraction).astype(np.uint8), (height, 1))


def compute_range_error(pixels, range_channel):
    """Return the maximum absolute difference, excluding the columns at the nadir."""
    return np.abs(pixels.astype(float) - range_channel)[range_channel > 3].max(initial=0)


@pytest.fixture
def sampler():
    write_png(Path("ramp.png"), create_range_ramp(1200, 400))
    box = (150, 100, 190, 130)
    instance = Instance(box, "a", Mask(box, np.ones((4, 4), np.float32)))
    return SceneSampler(
        [Scene(Path("ramp.png"), (1200, 400), [instance], "ramp", is_waterfall=True)], PreprocessingConfig(0.5, True)
    )


@given(st.integers(400, 3000), st.sampled_from([0.5, 1]))
def test_tiles_of_both_tta_passes_have_correct_range_channel(width, scale):
    errors = []

    class RangeCheckingDetector:
        preprocessing = PreprocessingConfig(scale, True)
        chip_px = 80
        uses_range = True
        single_pass = False

        def predict_tile(self, tile, **_):
            assert tile[..., 1].min() > UNKNOWN_RANGE
            errors.append(compute_range_error(tile[..., 0], tile[..., 1]))
            return []

    predict_image(RangeCheckingDetector(), create_range_ramp(width), True, 0)
    assert len(errors) >= 4 and max(errors) <= 3


def test_real_synthetic_and_site_chips_have_correct_range_channel(sampler, monkeypatch):
    monkeypatch.setattr(chips, "apply_photometric_augmentation", lambda chip, *_: chip / 255)
    monkeypatch.setattr(chips, "RANGE_JITTER", 0)
    backgrounds = write_backgrounds(
        replace(sampler.views[0].scene, instances=[]), sampler.preprocessing, 0.2, Path("site/seabed")
    )
    save_dataset(SceneCollection(["a"], backgrounds, Path("site")))
    site = open_dataset(Path("site"))
    samples = generate_copy_paste(sampler, site, 5, 0)
    synthetic_scenes = [write_sample(Path("synthetic"), index, sample) for index, sample in enumerate(samples)]
    save_dataset(SceneCollection(["a"], synthetic_scenes, Path("synthetic")))
    synthetic = open_dataset(Path("synthetic"))
    assert len(synthetic.scenes) == 5
    for scene in synthetic.scenes:
        row = read_grayscale(scene.path)[[0 if scene.instances[0].box[1] > 40 else -1]]  # a row outside the object
        assert compute_range_error(row, create_range_channel(scene.range_span, row.shape)) <= 3

    chip_sampler = chips.ChipSampler(
        sampler,
        ["a"],
        80,
        True,
        (sampler.create_synthetic_sampler(synthetic),),
        0.5,
        (sampler.create_synthetic_sampler(site),),
        True,
    )
    examples = [255 * chip_sampler(np.random.default_rng(seed))[0].numpy() for seed in range(300)]
    examples_with_range = [
        example[..., 2:-2] for example in examples if example[1].any()
    ]  # resampling blurs an image's edge
    assert len(examples_with_range) == pytest.approx(270, abs=15)
    assert (
        max(
            compute_range_error(np.median(pixels, axis=0), range_channel[0])
            for pixels, range_channel in examples_with_range
        )
        <= 4
    )


def test_range_channel_affects_features_and_requires_waterfall(smoke_run_working_directory):
    detector = syn2real.load_model(smoke_run_working_directory / "first/detector.ckpt")
    pixels = np.random.default_rng(0).integers(0, 255, (32, 48), np.uint8)

    def compute_features(span):
        channels = torch.tensor(np.stack([pixels, create_range_channel(span, pixels.shape)])) / 255
        return detector.network.backbone(normalize_local_contrast(channels[None]))

    near, far, unknown = compute_features((0, 0.2)), compute_features((0.8, 1)), compute_features(None)
    assert min((near - far).abs().mean(), (near - unknown).abs().mean()) > 0.05
    assert [view.range_span for view in detector.preprocessing.get_inference_views((512, 256), False)] == [None, None]
