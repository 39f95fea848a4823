"""What the DataModules share: loading the scenes, following the model's InputSpec, and building the loaders."""

import signal
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Subset, default_collate

from syn2real.config import BatchSize, DatasetSettings, Overrides, Split
from syn2real.config_loading import load_settings, validate_value
from syn2real.datamodules.sampling import EpochSampler, StepSampler
from syn2real.datasets.loading import load_directory
from syn2real.errors import InputError
from syn2real.files import PathLike
from syn2real.structures.boxes import Size
from syn2real.structures.scenes import Scene, SceneCollection, count_objects
from syn2real.transforms.preprocessing import PreprocessingConfig

VALIDATION_EXAMPLES = 64
MAX_WORKERS = 8

Task = Literal["detection", "inpainting", "generation"]
Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class InputSpec:
    """The examples that a model consumes. A DataModule follows the `input_spec` of the Trainer's model.

    Attributes:
        task: `detection` is a list of (chip, target) pairs. `inpainting` is a tuple of encoded patches, conditioning
            and class indices. `generation` is a tensor of images from -1 to 1.
        size: Width and height of a training example, in pixels.
        channel_count: Channels of an image. A detector's second channel is the range from the nadir.
        classes: Class names in the order of their indices. Empty for `generation`.
        preprocessing: How scenes are scaled and mirrored. None for `generation`.
        is_composited: Whether a `detection` batch is instead a ChipBatch, which the model composites on its device.
    """

    task: Task
    size: Size
    channel_count: int = 1
    classes: tuple[str, ...] = ()
    preprocessing: PreprocessingConfig | None = None
    is_composited: bool = False


class BaseDataModule(LightningDataModule):
    """The base class of the DataModules. Nothing is read until `setup`, or until `dataset` is accessed.

    Args:
        directory: A dataset from `syn2real prepare`, or a directory of labelled images, which is split in memory.
        batch_size: Examples per batch on each device.
        seed: Seed of the training examples. Splits and validation examples do not depend on it.
        dataset_settings: The `dataset` settings by name, such as `{"test": 0.2, "only_class": "MILCO"}`.
        num_workers: Loader processes for training. By default up to 8 with a GPU, and none without.
        sample_count: Number of images that a generator makes in `Trainer.predict`.
    """

    tasks: ClassVar[tuple[Task, ...]]  # the first is used for a model that has no `input_spec`
    input_spec: InputSpec  # this and the next three are set by `build_datasets`
    train_dataset: Any
    validation_dataset: Any
    collate: Collate

    def __init__(
        self,
        directory: PathLike | SceneCollection,
        batch_size: int = 16,
        *,
        seed: int = 0,
        dataset_settings: Overrides | None = None,
        num_workers: int | None = None,
        sample_count: int = 16,
    ) -> None:
        super().__init__()
        self.source, self.seed, self.num_workers, self.sample_count = directory, seed, num_workers, sample_count
        self.batch_size: int = validate_value(type(self).__name__, "batch_size", BatchSize, batch_size)
        self._requested_settings = load_settings("cpu", overrides={"dataset": dataset_settings or {}}).dataset

    @property
    def dataset(self) -> SceneCollection:
        """The real scenes, with their labels and splits."""
        return self._loaded[0]

    @property
    def settings(self) -> DatasetSettings:
        """The `dataset` settings, including those that a prepared dataset fixes."""
        return self._loaded[1]

    def fit_input_spec(self, task: Task) -> InputSpec:
        """Return the InputSpec that suits the training split.

        Args:
            task: One of `tasks`.
        """
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        """Build the datasets for the Trainer's model, or for the default task if there is no Trainer.

        Args:
            stage: Unused: every stage has the same datasets.
        """
        model = self.trainer.lightning_module if self.trainer else None
        input_spec = getattr(model, "input_spec", None) or self.fit_input_spec(self.tasks[0])
        if input_spec != getattr(self, "input_spec", None):
            self.build_datasets(input_spec)

    def build_datasets(self, input_spec: InputSpec) -> None:
        """Build the training and validation datasets.

        Args:
            input_spec: The examples that the model consumes.
        """
        self.check_task(input_spec.task)
        if input_spec.classes and (
            unknown := [name for name in self.dataset.classes if name not in input_spec.classes]
        ):
            raise InputError(
                f"{self.dataset.directory}: class {unknown[0]} is not one of the model's {list(input_spec.classes)}"
            )
        self.train_dataset = self._create_dataset(input_spec, "train", self.seed)
        # Validation examples are the same for every seed, so that runs' losses are comparable.
        self.validation_dataset = Subset(self._create_dataset(input_spec, "validation", 0), range(VALIDATION_EXAMPLES))
        self.collate, self.input_spec = self._get_collate(input_spec), input_spec

    def check_task(self, task: Task) -> None:
        """Raise InputError if this DataModule has no examples for a task.

        Args:
            task: The model's task.
        """
        if task not in self.tasks:
            raise InputError(
                f"{type(self).__name__} serves {' and '.join(self.tasks)} models, but the model's task is {task}"
            )

    def train_dataloader(self) -> DataLoader:
        """Return a loader that yields new examples in every epoch."""
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        sampler = EpochSampler(len(self.train_dataset), rank, world_size)
        if self.trainer:  # on resuming, Lightning starts the workers before it sets the epoch
            sampler.set_epoch(self.trainer.current_epoch)
        return self._create_train_loader(sampler, self.batch_size, persistent_workers=self._get_worker_count() > 0)

    def create_step_dataloader(self, steps: range, rank: int, world_size: int, batches_per_step: int = 1) -> DataLoader:
        """Return the commands' training loader, which resumes at any step and divides each batch between the ranks.

        Args:
            steps: The optimiser steps that remain.
            rank: This process's rank.
            world_size: Number of ranks, which must divide `batch_size`.
            batches_per_step: Batches whose gradients each step accumulates.
        """
        sampler = StepSampler(steps, self.batch_size * batches_per_step, rank, world_size)
        return self._create_train_loader(sampler, self.batch_size // world_size, worker_init_fn=_ignore_signals)

    def val_dataloader(self) -> DataLoader:
        """Return a loader of fixed examples from the validation split."""
        return DataLoader(self.validation_dataset, batch_size=self.batch_size, collate_fn=self.collate)

    def test_dataloader(self) -> DataLoader:
        """Return a loader of fixed examples from the test split."""
        self._get_test_scenes()
        return DataLoader(
            self._create_dataset(self.input_spec, "test", 0), batch_size=self.batch_size, collate_fn=self.collate
        )

    def predict_dataloader(self) -> DataLoader:
        """Return a loader of `sample_count` seeds, one for each image to generate."""
        seeds: Any = range(self.seed * self.sample_count, (self.seed + 1) * self.sample_count)
        return DataLoader(seeds, batch_size=self.batch_size)

    @cached_property
    def _loaded(self) -> tuple[SceneCollection, DatasetSettings]:
        if isinstance(self.source, SceneCollection):
            return self.source, self._requested_settings
        return self._load_directory(Path(self.source))

    def _load_directory(self, directory: Path) -> tuple[SceneCollection, DatasetSettings]:
        return load_directory(directory, self._requested_settings)

    def _create_dataset(self, input_spec: InputSpec, split: Split, seed: int) -> Any:
        raise NotImplementedError

    def _get_collate(self, input_spec: InputSpec) -> Collate:
        return default_collate

    def _get_test_scenes(self) -> list[Scene]:
        if not count_objects(scenes := self.dataset.get_split("test")):
            raise InputError(
                f"{self.dataset.directory}: has no test split with objects; set dataset.test, or use Trainer.validate"
            )
        return scenes

    def _get_worker_count(self) -> int:
        if self.num_workers is not None:
            return self.num_workers
        # Without a GPU, workers would only take cores from the network.
        return min(MAX_WORKERS, torch.get_num_threads() - 1) if torch.cuda.is_available() else 0

    def _create_train_loader(self, sampler: Iterable[int], batch_size: int, **options: Any) -> DataLoader:
        worker_count = self._get_worker_count()
        if worker_count and sys.platform == "linux":  # other start methods import torch and rerun the user's script
            options["multiprocessing_context"] = "fork"
        return DataLoader(
            self.train_dataset,
            batch_size=batch_size,
            sampler=sampler,
            num_workers=worker_count,
            collate_fn=self.collate,
            **options,
        )


def _ignore_signals(_worker_id: int) -> None:
    """Keep workers alive after a signal to the process group, so that the training process can save a checkpoint."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
