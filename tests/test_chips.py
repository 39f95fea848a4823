from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import syn2real
from syn2real.config import DatasetSettings
from syn2real.datamodules import MixedDataModule, SonarDataModule, SUIMDataModule
from syn2real.datamodules.images import ImageArrays
from syn2real.datasets.images import read_grayscale
from syn2real.datasets.splits import select_subset
from syn2real.datasets.storage import open_dataset
from syn2real.datasets.suim import read_suim
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, SceneCollection, count_objects
from syn2real.transforms.augmentation import add_gaussian_noise, find_noise_sigma, generate_augmented_crops
from syn2real.transforms.crops import Crop
from syn2real.transforms.preprocessing import PreprocessingConfig
from syn2real.transforms.tensors import tensor_to_images


@pytest.fixture(scope="module")
def scene_dataset(tmp_path_factory):
    """The scenes that the `chips` fixture is cropped from."""
    overrides = {"dataset": {"simulated_scenes": 40, "test": 0.2}}
    return open_dataset(syn2real.prepare("simulated", tmp_path_factory.mktemp("whole_scenes"), overrides=overrides))


def test_chips_inherit_scene_split_and_have_shadow_to_right(chips, scene_dataset):
    split_by_stem, dataset = {scene.path.stem: scene.split for scene in scene_dataset.scenes}, open_dataset(chips)
    object_chips = [scene for scene in dataset.scenes if scene.instances]
    assert len(object_chips) == count_objects(scene_dataset.scenes)
    assert all(scene.split == split_by_stem[scene.path.stem.rpartition("_")[0]] for scene in dataset.scenes)
    assert {scene.split for scene in dataset.scenes if not scene.instances} == {"train"}
    is_shadow_on_right = []
    for scene in object_chips:
        image, mask = read_grayscale(scene.path), scene.instances[0].mask.to_array((0, 0, 64, 64))
        columns, values = np.nonzero(mask)[1], image[mask]
        is_shadow_on_right.append(columns[values < 0.5 * image.mean()].mean() > columns[values > image.mean()].mean())
        assert 0 < scene.range_fraction < 1
    assert np.mean(is_shadow_on_right) > 0.95


def test_test_sources_and_their_duplicates_go_to_test_split(write_yolo_dataset):
    training_directory, test_directory = (
        write_yolo_dataset("first"),
        write_yolo_dataset("later", count=2, first_seed=105),
    )
    dataset = open_dataset(syn2real.prepare(training_directory, "data", test=test_directory))
    test_names = {dataset.get_relative_name(scene) for scene in dataset.scenes if scene.split == "test"}
    # first/5.png has the same seed as later/0.png, so it is a duplicate.
    assert test_names == {"images/later/0.png", "images/later/1.png", "images/first/5.png"}


def test_select_subset_limits_each_class_and_preserves_other_splits(chips, scene_dataset):
    dataset = open_dataset(chips)
    subset = select_subset(dataset, DatasetSettings(train_objects=5))
    assert Counter(scene.instances[0].label for scene in subset.get_split("train") if scene.instances) == {
        "cone": 5,
        "cylinder": 5,
    }
    assert subset.get_split("test")
    assert [scene.path for scene in subset.get_split("test")] == [scene.path for scene in dataset.get_split("test")]
    cones = select_subset(scene_dataset, DatasetSettings(only_class="cone", train_objects=3))
    assert {instance.label for scene in cones.scenes for instance in scene.instances} == {"cone"}
    assert 0 < count_objects(cones.get_split("train")) <= 3


@settings(max_examples=25)
@given(st.integers(0, 999))
def test_augmented_crop_mask_aligns_with_pixels(seed):
    object_mask = np.zeros((64, 64), bool)
    object_mask[14:34, 20:44] = np.tri(20, 24)
    mask = Mask.from_pixels(object_mask)
    crop = Crop(np.where(object_mask, 200, 20).astype(np.uint8), [Instance(mask.extent, "a", mask)], None)
    original, *augmented_crops = generate_augmented_crops([crop], 3, np.random.default_rng(seed))
    assert original is crop
    assert len(augmented_crops) == 2
    for augmented in augmented_crops:
        bright_mask, label_mask = (
            augmented.pixels > augmented.pixels.max() / 2,
            augmented.instances[0].mask.to_array((0, 0, 64, 64)),
        )
        assert (bright_mask & label_mask).sum() > 0.88 * (bright_mask | label_mask).sum()


def test_find_noise_sigma_reaches_target_on_dark_images_and_is_not_negative():
    images = list(np.random.default_rng(0).integers(0, 30, (20, 32, 32), np.uint8))
    sigma, rng = find_noise_sigma(images, 20), np.random.default_rng(1)
    assert np.mean([add_gaussian_noise(image, sigma, rng).std() for image in images]) == pytest.approx(20, abs=0.3)
    assert find_noise_sigma(images, 5) == 0


def test_epoch_yields_each_chip_once(chips):
    arrays = ImageArrays.from_scenes(open_dataset(chips), 64, 20)
    datamodule = SonarDataModule(chips, 4)
    datamodule.build_datasets(datamodule.fit_input_spec("generation"))
    examples = datamodule.train_dataset
    epochs = [
        [int(tensor_to_images(examples[start + index][None]).sum()) for index in range(len(examples))]
        for start in (0, len(examples))
    ]
    assert epochs[0] != epochs[1]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(arrays.train.sum((1, 2)))


def test_mix_without_real_data_yields_only_unaugmented_synthetic_images(chips):
    dataset = open_dataset(chips)
    synthetic = SceneCollection(dataset.classes, dataset.get_split("train")[:3], source_scenes={})
    datamodule = MixedDataModule(dataset, 4, synthetic=[synthetic], use_real=False)
    datamodule.build_datasets(replace(datamodule.fit_input_spec("detection"), preprocessing=PreprocessingConfig(1.0)))
    examples = datamodule.train_dataset
    sampled_images = {(255 * examples[index][0][0]).round().byte().numpy().tobytes() for index in range(9)}
    assert (len(examples), sampled_images) == (
        3,
        {read_grayscale(scene.path).tobytes() for scene in synthetic.scenes},
    )


def test_suim_is_read_as_rgb_despite_impure_and_oversized_masks(suim):
    dataset = read_suim(suim)
    assert (len(dataset.get_split("train")), len(dataset.get_split("validation"))) == (6, 2)
    assert {(scene.instances[0].label, scene.instances[0].box) for scene in dataset.scenes} == {
        ("fish", (10, 5, 40, 25))
    }
    datamodule = SUIMDataModule(suim, 4, image_px=32)
    datamodule.setup()
    red, _, blue = datamodule.train_dataset[0]
    assert red.shape == (32, 32)
    assert blue.mean() > red.mean() + 1


def test_suim_is_rejected_for_unsupported_commands_and_missing_masks(suim, run_expecting_error):
    experiments_directory = Path(__file__).parents[1] / "experiments"
    assert "unet or dcgan" in run_expecting_error(
        "train", experiments_directory / "mask_rcnn.yaml", "--data", suim, "--preset", "smoke"
    )
    assert "SUIM" in run_expecting_error("prepare", suim, "--out", "data")
    Image.new("RGB", (8, 8)).save(suim / "TEST/images/unpaired.jpg")
    assert "unpaired.jpg: has no mask" in run_expecting_error(
        "train", experiments_directory / "dcgan.yaml", "--data", suim
    )


def test_read_suim_reads_real_pairs(real_data):
    label_by_stem = {scene.path.stem: scene.instances[0].label for scene in read_suim(real_data / "suim").scenes}
    assert (len(label_by_stem), label_by_stem["w_r_147_"]) == (8, "wreck")
