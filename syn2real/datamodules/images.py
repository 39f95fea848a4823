"""Square images of one size: the training data of unconditional generators, and the reference for sample metrics."""

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
import torch

from syn2real.datamodules.sampling import ShuffledDataset
from syn2real.datasets.images import read_rgb
from syn2real.errors import InputError
from syn2real.structures.scenes import Scene, SceneCollection
from syn2real.transforms.crops import crop_backgrounds, crop_objects
from syn2real.transforms.preprocessing import PreprocessingConfig, SceneSampler
from syn2real.transforms.tensors import images_to_tensor

BACKGROUND_CHIP_COUNT = 200


@dataclass(frozen=True)
class ImageArrays:
    """Real images as uint8 arrays of shape (N, H, W), or (N, H, W, 3) for photographs.

    Attributes:
        train: Chips around the training split's objects.
        validation: Chips around the validation split's objects.
        seabed: Chips of the training split that contain no object. Empty if there is no free seabed.
        object_px: Median object size in the chips. None for photographs.
    """

    train: np.ndarray
    validation: np.ndarray
    seabed: np.ndarray
    object_px: float | None = None

    @classmethod
    def from_scenes(cls, dataset: SceneCollection, image_px: int, object_px: float) -> ImageArrays:
        """Crop sonar scenes, or resize photographs.

        Args:
            dataset: The split dataset.
            image_px: Side of each image.
            object_px: Median object size to scale sonar scenes to.
        """
        train, validation = dataset.get_split("train"), dataset.get_split("validation")
        if dataset.is_optical:
            if not (train and validation):
                raise InputError(f"{dataset.directory}: too few photographs for both a training and a validation split")
            return cls(stack_photographs(train, image_px), stack_photographs(validation, image_px), np.empty(0))
        preprocessing = PreprocessingConfig.from_scenes(dataset, object_px)
        sampler = SceneSampler(train, preprocessing)
        seabed = np.array([crop.pixels for crop in crop_backgrounds(sampler, image_px, BACKGROUND_CHIP_COUNT)])
        validation_chips = stack_object_crops(SceneSampler(validation, preprocessing), image_px)
        return cls(stack_object_crops(sampler, image_px), validation_chips, seabed, sampler.object_px)


def stack_object_crops(sampler: SceneSampler, image_px: int) -> np.ndarray:
    """Return one uint8 chip per object, as an array of shape (N, image_px, image_px).

    Args:
        sampler: The scenes at working scale.
        image_px: Side of each chip.
    """
    return np.array([crop.pixels for crop in crop_objects(sampler, image_px)])


def stack_photographs(scenes: list[Scene], image_px: int) -> np.ndarray:
    """Return resized RGB images, as a uint8 array of shape (N, image_px, image_px, 3).

    Args:
        scenes: The photographs.
        image_px: Side of each image.
    """
    size = image_px, image_px
    return np.array([cv2.resize(read_rgb(scene.path), size, interpolation=cv2.INTER_AREA) for scene in scenes])


class ImageDataset(ShuffledDataset):
    """Images as tensors from -1 to 1, each flipped with probability 0.5.

    Args:
        images: uint8, of shape (N, H, W) or (N, H, W, 3).
        flip_axis: The image axis to flip: 0 for rows, 1 for columns.
        seed: Seed of the order and the flips.
    """

    def __init__(self, images: np.ndarray, flip_axis: int, seed: int) -> None:
        super().__init__([partial(_flip_randomly, image, flip_axis) for image in images], seed)
        self.images = images


def _flip_randomly(image: np.ndarray, axis: int, rng: np.random.Generator) -> torch.Tensor:
    return images_to_tensor((np.flip(image, axis) if rng.random() < 0.5 else image)[None])[0]
