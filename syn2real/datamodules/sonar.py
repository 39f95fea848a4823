"""The DataModule for real sonar images."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from syn2real.config import DatasetSettings, Split
from syn2real.datamodules.base import BaseDataModule, Collate, InputSpec, Task
from syn2real.datamodules.chips import ChipSampler, fit_chip_px
from syn2real.datamodules.composites import CompositeSampler
from syn2real.datamodules.images import ImageDataset, stack_object_crops
from syn2real.datamodules.sampling import RandomSampleDataset
from syn2real.datasets.images import read_grayscale
from syn2real.datasets.sources import find_images
from syn2real.datasets.suim import is_suim
from syn2real.errors import InputError
from syn2real.files import PathLike
from syn2real.sonar.processing import detect_waterfall
from syn2real.structures.boxes import get_image_size
from syn2real.structures.scenes import Scene, SceneCollection
from syn2real.transforms.patches import Patch, PatchSampler, fit_patch_size
from syn2real.transforms.preprocessing import PreprocessingConfig, SceneSampler

InpaintingBatch = tuple[Tensor, Tensor, Tensor]


class SonarDataModule(BaseDataModule):
    """Labelled sonar images, cropped for the Trainer's model. An epoch has one example per training object.

    Args:
        directory: A dataset from `syn2real prepare`, or a directory of labelled images, which is split in memory.
        batch_size: Examples per batch on each device.
        image_px: Image size that `from_datamodule` gives an unconditional generator.
        predict_directory: Images for a detector's `Trainer.predict`. By default the test split, or else validation.
        options: `seed`, `dataset_settings`, `num_workers` and `sample_count`, as for BaseDataModule.
    """

    tasks: ClassVar[tuple[Task, ...]] = ("detection", "inpainting", "generation")

    def __init__(
        self,
        directory: PathLike | SceneCollection,
        batch_size: int = 16,
        *,
        image_px: int = 64,
        predict_directory: PathLike | None = None,
        **options: Any,
    ) -> None:
        super().__init__(directory, batch_size, **options)
        self.image_px, self.predict_directory = image_px, predict_directory

    @cached_property
    def train_sampler(self) -> SceneSampler:
        """The training scenes, scaled so that the median object is `dataset.object_px` across."""
        preprocessing = PreprocessingConfig.from_scenes(self.dataset, self.settings.object_px)
        return SceneSampler(self.dataset.get_split("train"), preprocessing)

    @property
    def object_px(self) -> float:
        """The median size of the training objects at working scale."""
        return self.train_sampler.object_px

    def fit_input_spec(self, task: Task) -> InputSpec:
        """Return the InputSpec that suits the training split's classes and object sizes.

        Args:
            task: One of `tasks`.
        """
        self.check_task(task)
        if task == "generation":
            return InputSpec(task, (self.image_px, self.image_px))
        sampler = self.train_sampler
        size = fit_patch_size(sampler) if task == "inpainting" else (fit_chip_px(sampler),) * 2
        return InputSpec(task, size, 1, tuple(self.dataset.classes), sampler.preprocessing)

    def test_dataloader(self) -> DataLoader:
        """Return a loader of the test split: whole scenes for a detector, and fixed examples for a generator."""
        if self.input_spec.task == "detection":
            return DataLoader(SceneImageDataset(self._get_test_scenes()), collate_fn=list)
        return super().test_dataloader()

    def predict_dataloader(self) -> DataLoader:
        """Return a loader of whole scenes for detection, validation patches for inpainting, or seeds for generation."""
        if self.input_spec.task == "generation":
            return super().predict_dataloader()
        if self.input_spec.task == "inpainting":
            factory = self._create_dataset(self.input_spec, "validation", self.seed).factory
            return DataLoader(
                RandomSampleDataset(factory, self.seed, self.sample_count),
                batch_size=self.batch_size,
                collate_fn=PatchBatch,
            )
        if self.predict_directory:
            return DataLoader(
                SceneImageDataset(find_images([Path(self.predict_directory)]), self.settings.waterfall), collate_fn=list
            )
        return DataLoader(
            SceneImageDataset(self.dataset.get_split("test") or self.dataset.get_split("validation")), collate_fn=list
        )

    def _load_directory(self, directory: Path) -> tuple[SceneCollection, DatasetSettings]:
        if is_suim(directory):
            raise InputError(f"{directory}: is SUIM, not sonar; use SUIMDataModule")
        return super()._load_directory(directory)

    def _create_dataset(self, input_spec: InputSpec, split: Split, seed: int) -> Any:
        sampler = self._get_scene_sampler(input_spec, split)
        if input_spec.task == "generation":
            if input_spec.channel_count != 1:
                raise InputError(f"{self.dataset.directory}: sonar is grayscale, so the model needs image_channels=1")
            # Flipping along the track keeps shadows on their side.
            return ImageDataset(stack_object_crops(sampler, input_spec.size[0]), 0, seed)
        if input_spec.task == "inpainting":
            patches = PatchSampler(sampler, input_spec.size, sampler.preprocessing.has_fixed_shadow_direction)
            return RandomSampleDataset(patches, seed, len(sampler.objects))
        chips = (
            CompositeSampler(input_spec, sampler)
            if input_spec.is_composited
            else ChipSampler.from_input_spec(sampler, input_spec)
        )
        return RandomSampleDataset(chips, seed, len(sampler.objects))

    def _get_scene_sampler(self, input_spec: InputSpec, split: Split) -> SceneSampler:
        preprocessing = input_spec.preprocessing or self.train_sampler.preprocessing
        if split == "train" and preprocessing == self.train_sampler.preprocessing:
            return self.train_sampler
        return SceneSampler(self.dataset.get_split(split), preprocessing)

    def _get_collate(self, input_spec: InputSpec) -> Collate:
        if input_spec.task == "inpainting":
            return partial(collate_patches, list(input_spec.classes))
        return list if input_spec.task == "detection" and not input_spec.is_composited else default_collate


# The next two are plain classes: Lightning rebuilds every dataclass in a batch, and fails on the frozen ones inside.
class SceneImage:
    """A whole image for a detector's `test_step` or `predict_step`.

    Args:
        scene: Its path, size and any labels.
        pixels: uint8, of shape (H, W).
    """

    def __init__(self, scene: Scene, pixels: np.ndarray) -> None:
        self.scene, self.pixels = scene, pixels


class PatchBatch:
    """A batch for an inpainting model's `predict_step`.

    Args:
        patches: Patches around real objects.
    """

    def __init__(self, patches: list[Patch]) -> None:
        self.patches = patches


class SceneImageDataset(Dataset):
    """Whole images, decoded on access.

    Args:
        scenes: Labelled scenes, or paths of unlabelled images.
        is_waterfall: Whether the unlabelled images are waterfalls. By default this is detected for each image.
    """

    def __init__(self, scenes: list[Scene] | list[Path], is_waterfall: bool | None = None) -> None:
        self.scenes, self.is_waterfall = scenes, is_waterfall

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> SceneImage:
        source = self.scenes[index]
        if isinstance(source, Scene):
            return SceneImage(source, read_grayscale(source.path))
        pixels = read_grayscale(source)
        is_waterfall = detect_waterfall(pixels) if self.is_waterfall is None else self.is_waterfall
        return SceneImage(Scene(source, get_image_size(pixels), is_waterfall=is_waterfall), pixels)


def collate_patches(classes: list[str], patches: list[Patch]) -> InpaintingBatch:
    """Return the encoded pixels (N, 1, H, W), the conditioning (N, 4, H, W) and the class indices (N).

    Args:
        classes: Class names in the order of their indices.
        patches: Patches of one size.
    """
    pixels = torch.from_numpy(np.stack([patch.encode()[None] for patch in patches]))
    return pixels, *stack_conditioning(classes, patches)


def stack_conditioning(classes: list[str], patches: list[Patch]) -> tuple[Tensor, Tensor]:
    """Return the conditioning (N, 4, H, W) and the class indices (N).

    Args:
        classes: Class names in the order of their indices.
        patches: Patches of one size.
    """
    conditioning = torch.from_numpy(np.stack([patch.get_conditioning() for patch in patches]))
    return conditioning, torch.tensor([classes.index(patch.instance.label) for patch in patches])
