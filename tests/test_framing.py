from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import syn2real
from syn2real.datamodules.chips import ChipSampler
from syn2real.datasets.storage import open_dataset
from syn2real.sonar.measurement import split_mask
from syn2real.sonar.processing import detect_waterfall
from syn2real.sonar.simulator import simulate_scene
from syn2real.structures.boxes import compute_iou
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene, SceneCollection
from syn2real.transforms.preprocessing import PreprocessingConfig, SceneSampler, ViewTransform


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return open_dataset(syn2real.prepare("simulated", tmp_path_factory.mktemp("dataset"), preset="smoke"))


def fit_preprocessing(*widths_and_object_sizes):
    scenes = [
        Scene(Path(), (width, width), [Instance((0, 0, object_px, object_px), "a")], is_waterfall=True)
        for width, object_px in widths_and_object_sizes
    ]
    return PreprocessingConfig.from_scenes(SceneCollection(["a"], scenes), object_px=20)


def get_inference_widths(preprocessing, width):
    return {view.scaled_size[0] for view in preprocessing.get_inference_views((width, 99), is_waterfall=True)}


def test_from_scenes_infers_whether_object_size_scales_with_width():
    assert get_inference_widths(fit_preprocessing((1000, 40), (500, 20)), 2000) == {500}
    assert get_inference_widths(fit_preprocessing((1000, 40), (500, 40)), 2000) == {1000}


def test_inference_uses_both_scales_when_ambiguous():
    assert get_inference_widths(fit_preprocessing((1000, 40)), 1000) == {500}
    assert get_inference_widths(fit_preprocessing((1000, 40)), 2000) == {500, 1000}


@given(st.integers(150, 400), st.floats(0.5, 2), st.booleans(), st.booleans())
def test_view_pixels_match_view_affine(width, scale, mirrored, from_nadir):
    image = np.zeros((60, width), np.uint8)
    x = 10 if mirrored else width - 50
    image[20:44, x : x + 40] = 255
    view = ViewTransform.from_size((width, 60), scale, mirrored, from_nadir)
    assert Mask.from_pixels(view.apply(image) > 127).extent == pytest.approx(
        view.affine.transform_box((x, 20, x + 40, 44)), abs=0.6
    )


def test_detect_waterfall_accepts_only_two_sided_images():
    for seed in range(10):
        image = simulate_scene(np.random.default_rng(seed)).image
        assert detect_waterfall(image)
        assert not detect_waterfall(np.tile(image, 3))
        assert not any(map(detect_waterfall, [image[:, 256:], image[:, :256], image.T, np.zeros_like(image)]))


def test_each_object_is_in_one_view_with_shadow_to_right(dataset):
    sampler = SceneSampler(dataset.scenes, PreprocessingConfig.from_scenes(dataset, 20))
    assert len(sampler.objects) == sum(len(scene.instances) for scene in dataset.scenes) > 20
    for view, instance in sampler.objects:
        highlight, shadow = split_mask(sampler.read_pixels(view), instance.mask.to_array((0, 0, *view.transform.size)))
        assert np.nonzero(highlight)[1].mean() < np.nonzero(shadow)[1].mean()


def test_chip_labels_align_with_objects(dataset):
    chip_sampler = ChipSampler(
        SceneSampler(dataset.scenes, PreprocessingConfig(1.0)), dataset.classes, 80, has_fixed_shadow_direction=False
    )
    examples = [chip_sampler(np.random.default_rng(seed)) for seed in range(60)]
    shadow_ratios, ious = [], []
    for chip, target in examples:
        assert target["boxes"].shape == (len(target["labels"]), 4)
        assert set(target["labels"].tolist()) <= {1, 2}
        for box, mask in zip(target["boxes"].tolist(), target["masks"].numpy(), strict=True):
            ious.append(compute_iou(Mask.from_pixels(mask).extent, box))
            shadow_ratios.append(np.percentile(chip[0].numpy()[mask == 1], 25) / chip.median())
    assert np.median(ious) > 0.9
    assert np.median(shadow_ratios) < 0.4
    assert 5 < sum(not len(target["labels"]) for _, target in examples) < 30
    assert (chip_sampler(np.random.default_rng(3))[0] == examples[3][0]).all()
