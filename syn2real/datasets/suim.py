"""Reads the SUIM dataset of underwater photographs (Islam et al., IROS 2020) without copying it."""

from pathlib import Path

import cv2
import numpy as np

from syn2real.config import Split
from syn2real.console import track_progress
from syn2real.datasets.images import is_image, read_image_size, read_rgb
from syn2real.errors import InputError
from syn2real.files import hash_file
from syn2real.structures.boxes import Size
from syn2real.structures.scenes import Instance, Scene, SceneCollection

# Indexed by a mask color's bits: 4 * red + 2 * green + blue.
CLASSES = ("water", "diver", "plant", "wreck", "robot", "reef", "fish", "sea floor")
VALIDATION_STRIDE = 4  # used if there is no TEST directory


def is_suim(directory: Path) -> bool:
    """Return whether a directory has SUIM's layout and no other label files.

    Args:
        directory: Any path. Other datasets also have images/ and masks/, so a mask name like d_r_47_.bmp is required.
    """
    training_directory = _get_training_directory(directory)
    label_patterns = ("**/*.json", "labels/**/*.txt", "images/*.txt")
    has_layout = (training_directory / "images").is_dir() and any(training_directory.glob("masks/?_?_[0-9]*.bmp"))
    return has_layout and not any(any(directory.glob(pattern)) for pattern in label_patterns)


def read_suim(directory: Path) -> SceneCollection:
    """Read SUIM, with one instance per photograph for its dominant class.

    Args:
        directory: The dataset root, whose TEST part becomes the validation split, or one directory with images/ and
            masks/, of which every `VALIDATION_STRIDE`-th photograph is used for validation.
    """
    scenes = _read_scenes(_get_training_directory(directory), "train")
    if (directory / "TEST").is_dir():
        scenes += _read_scenes(directory / "TEST", "validation")
    else:
        for scene in scenes[::VALIDATION_STRIDE]:
            scene.split = "validation"
    for index, scene in enumerate(scenes):
        scene.group = index
    used_classes = {instance.label for scene in scenes for instance in scene.instances}
    return SceneCollection([name for name in CLASSES if name in used_classes], scenes, directory, is_optical=True)


def read_class_map(mask_path: Path, size: Size) -> np.ndarray:
    """Read a mask as uint8 [H, W] indices into `CLASSES`.

    Args:
        mask_path: An RGB mask. Each channel is thresholded, since some SUIM masks have inexact colors.
        size: The photograph's width and height. The mask is cropped to it, since some masks are taller.
    """
    return (read_rgb(mask_path)[: size[1], : size[0]] >= 128) @ np.array([4, 2, 1], np.uint8)


def _get_training_directory(directory: Path) -> Path:
    return directory / "train_val" if (directory / "train_val").is_dir() else directory


def _read_scenes(directory: Path, split: Split) -> list[Scene]:
    paths = sorted(path for path in directory.glob("images/[!.]*") if is_image(path))
    scenes = []
    for path in track_progress(paths, "Reading SUIM", unit=" images"):
        mask_path, size = directory / "masks" / f"{path.stem}.bmp", read_image_size(path)
        if not mask_path.is_file():
            raise InputError(f"{path}: has no mask at {mask_path}")
        instance = _find_dominant_instance(read_class_map(mask_path, size))
        scenes.append(Scene(path, size, [instance], hash_file(path), split))
    return scenes


def _find_dominant_instance(class_map: np.ndarray) -> Instance:
    """Return the bounding box of the class with the largest area. Water is chosen only if it is the only class."""
    areas = np.bincount(class_map.ravel(), minlength=len(CLASSES))
    class_index = 1 + int(areas[1:].argmax()) if areas[1:].any() else 0
    x, y, width, height = cv2.boundingRect((class_map == class_index).astype(np.uint8))
    return Instance((x, y, x + width, y + height), CLASSES[class_index])
