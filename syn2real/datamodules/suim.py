"""The DataModule for SUIM's underwater photographs."""

from pathlib import Path
from typing import Any

from syn2real.config import DatasetSettings, Split
from syn2real.datamodules.base import BaseDataModule, InputSpec, Task
from syn2real.datamodules.images import ImageDataset, stack_photographs
from syn2real.datasets.suim import is_suim
from syn2real.errors import InputError
from syn2real.files import PathLike
from syn2real.structures.scenes import SceneCollection


class SUIMDataModule(BaseDataModule):
    """SUIM's photographs in RGB, for DCGAN and UnconditionalDiffusion. Its TEST directory is the validation split.

    Args:
        directory: The SUIM dataset, or one directory of its images/ and masks/.
        batch_size: Images per batch on each device.
        image_px: Image size that `from_datamodule` gives a model.
        options: `seed`, `dataset_settings`, `num_workers` and `sample_count`, as for BaseDataModule.
    """

    tasks = ("generation",)

    def __init__(
        self, directory: PathLike | SceneCollection, batch_size: int = 16, *, image_px: int = 64, **options: Any
    ) -> None:
        super().__init__(directory, batch_size, **options)
        self.image_px = image_px

    def fit_input_spec(self, task: Task) -> InputSpec:
        """Return the InputSpec of RGB images of `image_px`.

        Args:
            task: Must be `generation`.
        """
        self.check_task(task)
        return InputSpec(task, (self.image_px, self.image_px), 3)

    def _load_directory(self, directory: Path) -> tuple[SceneCollection, DatasetSettings]:
        if not is_suim(directory):
            raise InputError(f"{directory}: not SUIM; expected images/ and masks/, directly or under train_val/")
        return super()._load_directory(directory)

    def _create_dataset(self, input_spec: InputSpec, split: Split, seed: int) -> ImageDataset:
        if input_spec.channel_count != 3:
            raise InputError(f"{self.dataset.directory}: SUIM is RGB, so the model needs image_channels=3")
        # Photographs have a fixed up direction, so they are flipped horizontally.
        return ImageDataset(stack_photographs(self.dataset.get_split(split), input_spec.size[0]), 1, seed)
