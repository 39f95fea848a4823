"""Seabed that a model has seen is recognized by content, in `evaluate` and in a site."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from labels import YOLO_ROW, write_files
from processes import EXPERIMENTS

import syn2real
from syn2real.commands.adaptation import read_site
from syn2real.commands.evaluate import resolve_split_name
from syn2real.commands.generate import write_synthetic_dataset
from syn2real.commands.label import label_with_model
from syn2real.config import Settings
from syn2real.datamodules import MixedDataModule
from syn2real.datasets.images import read_grayscale
from syn2real.datasets.leakage import compute_scene_hashes, compute_training_hashes
from syn2real.datasets.sources import read_sources
from syn2real.datasets.splits import get_training_scenes
from syn2real.datasets.storage import open_dataset
from syn2real.errors import InputError
from syn2real.sonar.simulator import simulate_scene
from syn2real.training.checkpoints import Checkpoint, CheckpointMetadata

EDITS = {
    "same.bmp": lambda image: image,
    "compressed.jpg": lambda image: image,
    "resized.png": lambda image: cv2.resize(image, None, fx=0.75, fy=0.75, interpolation=cv2.INTER_AREA),
    "flipped.png": np.fliplr,
    "turned.png": np.rot90,
    "overlapping.png": lambda image: np.vstack([image[128:], create_new_image()[:128]]),
}


def create_new_image():
    return simulate_scene(np.random.default_rng(999)).image


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """The same scenes and splits, as whole images and as chips."""
    directory = tmp_path_factory.mktemp("leakage")
    whole = syn2real.prepare("simulated", directory / "whole", "cpu", overrides={"dataset.simulated_scenes": 5})
    chips = syn2real.prepare(whole, directory / "chips", "cpu", overrides={"dataset.chip_px": 64})
    return {"whole": open_dataset(whole), "chips": open_dataset(chips)}


def create_checkpoint(dataset):
    hashes = compute_training_hashes(dataset, [], {})
    metadata = CheckpointMetadata(
        "detector", {}, dataset.compute_fingerprint(), [], [], {}, 0, get_training_scenes(dataset), scene_hashes=hashes
    )
    return Checkpoint("detector.ckpt", {}, CheckpointMetadata.from_dict(metadata.to_dict()))


def resolve_for_image(checkpoint, name, image):
    files = {name: np.ascontiguousarray(image), f"{Path(name).stem}.txt": YOLO_ROW}
    dataset = read_sources([write_files(files, Path(name).stem)])
    return resolve_split_name(checkpoint, dataset, dataset.scenes, "test")


@pytest.mark.parametrize("kind", ["whole", "chips"])
@pytest.mark.parametrize("name", EDITS)
def test_evaluate_recognizes_edited_training_image(datasets, kind, name):
    image = read_grayscale(datasets["whole"].get_split("train")[0].path)
    with pytest.raises(InputError, match=f"{name}: detector.ckpt was trained on this seabed"):
        resolve_for_image(create_checkpoint(datasets[kind]), name, EDITS[name](image))


@pytest.mark.parametrize("kind", ["whole", "chips"])
def test_evaluate_reports_only_new_seabed_as_test(datasets, kind):
    checkpoint, validation_scene = create_checkpoint(datasets[kind]), datasets["whole"].get_split("validation")[0]
    assert resolve_for_image(checkpoint, "a.jpg", read_grayscale(validation_scene.path)) == "validation"
    assert resolve_for_image(checkpoint, "b.jpg", create_new_image()) == "test"


def test_evaluate_recognizes_chips_of_training_images(datasets):
    checkpoint, chips = create_checkpoint(datasets["whole"]), datasets["chips"]
    assert resolve_split_name(checkpoint, chips, chips.get_split("validation"), "test") == "validation"
    with pytest.raises(InputError, match="trained on this seabed"):
        resolve_split_name(checkpoint, chips, chips.get_split("train"), "test")


@pytest.mark.parametrize("kind", ["whole", "chips"])
def test_site_excludes_reencoded_labelled_images(datasets, kind, tmp_path):
    files = {
        f"{split}.jpg": read_grayscale(datasets["whole"].get_split(split)[0].path) for split in ("train", "validation")
    }
    site = write_files(files | {"new.jpg": create_new_image()})
    assert [scene.path.name for scene in read_site([site], datasets[kind], Settings(), tmp_path)] == ["new.jpg"]


def test_training_hashes_include_those_of_initial_weights(datasets):
    hashes = compute_training_hashes(datasets["whole"], [], {"train": {"a": "x"}, "validation": {"b": "y"}})
    assert "a" in hashes["train"] and "b" not in hashes["validation"]


@pytest.mark.usefixtures("fast_evaluation")
def test_reencoded_held_out_scene_is_refused_if_initial_weights_were_trained_on_it(datasets):
    def read_scene(name):
        files = {name: create_new_image(), "a.txt": YOLO_ROW}
        return read_sources([write_files(files, name.replace(".", "_"))]).scenes[0]

    def add_inherited_scene(checkpoint):
        hashes = compute_training_hashes(dataset, [], {"train": compute_scene_hashes([inherited_scene])})
        metadata = replace(checkpoint.metadata, inherited_scenes={inherited_scene.digest: "a.png"}, scene_hashes=hashes)
        return replace(checkpoint, metadata=metadata)

    def train_model(experiment):
        overrides = {"generator": {"steps": 1, "channels": [8]}, "detector": {"steps": 1, "backbone": "test_resnet"}}
        path = syn2real.train(
            EXPERIMENTS / f"{experiment}.yaml", dataset.directory, preset="smoke", overrides=overrides
        )
        return Checkpoint.read(path, None)

    def build_datasets(real, synthetic_directory):
        datamodule = MixedDataModule(real, synthetic=synthetic_directory)
        datamodule.build_datasets(datamodule.fit_input_spec("detection"))

    dataset, inherited_scene = datasets["whole"], read_scene("a.png")
    test_scene = replace(read_scene("a.jpg"), split="test", group=99, instances=[])
    leaking_dataset = replace(dataset, scenes=[*dataset.scenes, test_scene])
    generator = add_inherited_scene(train_model("ddim"))
    synthetic = write_synthetic_dataset(generator, dataset, Path("synthetic"), 1, 0)
    build_datasets(dataset, "synthetic")
    with pytest.raises(InputError, match=r"a\.jpg: synthetic was trained on this seabed"):
        build_datasets(leaking_dataset, "synthetic")
    with pytest.raises(InputError, match=r"a\.jpg: .*generator\.ckpt was trained on this seabed"):
        write_synthetic_dataset(generator, leaking_dataset, Path("other"), 1, 0)

    samples = replace(synthetic, provenance={"labels": "none", "working_px": 20}, inherited_hashes={})
    label_with_model(samples, add_inherited_scene(train_model("mask_rcnn")), Path("labelled"), 0.01)
    with pytest.raises(InputError, match=r"a\.jpg: labelled was trained on this seabed"):
        build_datasets(leaking_dataset, "labelled")
