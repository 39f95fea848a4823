"""The base class of every model, and of the unconditional generators."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import fsspec
import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor

from syn2real.config import SamplerName
from syn2real.datamodules.base import BaseDataModule, InputSpec
from syn2real.errors import InputError
from syn2real.training.checkpoints import migrate_hyperparameters


class BaseModule(LightningModule):
    """A model that declares its input, so that a DataModule can produce it."""

    @property
    def input_spec(self) -> InputSpec:
        """The examples that this model consumes."""
        raise NotImplementedError

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """As Lightning's method, and also for the parameter names in checkpoints of formats 1 to 4.

        Args:
            checkpoint_path: A path, URL or binary file.
            args: Passed to Lightning's method.
            kwargs: Passed to Lightning's method. They override the stored constructor parameters.
        """
        # Lightning silently drops stored parameters that the constructor does not have.
        if isinstance(checkpoint_path, str | Path):
            with fsspec.open(str(checkpoint_path), "rb") as file:
                return cls.load_from_checkpoint(file, *args, **kwargs)
        offset = checkpoint_path.tell()
        stored = torch.load(checkpoint_path, "cpu", weights_only=kwargs.get("weights_only")).get("hyper_parameters", {})
        checkpoint_path.seek(offset)
        renamed = {name: value for name, value in migrate_hyperparameters(stored).items() if name not in stored}
        return super().load_from_checkpoint(checkpoint_path, *args, **renamed | kwargs)


class UnconditionalGenerator(BaseModule):
    """A generator of unlabelled square images. A subclass implements `sample` and Lightning's training hooks.

    Args:
        image_px: Side of the images.
        image_channels: 1 for sonar, or 3 for RGB photographs.
        learning_rate: For the subclass's `configure_optimizers`.
    """

    def __init__(self, image_px: int = 64, image_channels: int = 1, learning_rate: float = 2e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.image_px, self.image_channels, self.learning_rate = image_px, image_channels, learning_rate

    @classmethod
    def from_datamodule(cls, datamodule: BaseDataModule, **hparams: Any) -> Self:
        """Create a model for a DataModule's image size and channels.

        Args:
            datamodule: A SonarDataModule or SUIMDataModule.
            hparams: Constructor parameters, which take precedence.
        """
        input_spec = datamodule.fit_input_spec("generation")
        return cls(**{"image_px": input_spec.size[0], "image_channels": input_spec.channel_count} | hparams)

    @property
    def input_spec(self) -> InputSpec:
        """Batches of images from -1 to 1, of shape (N, image_channels, image_px, image_px)."""
        return InputSpec("generation", (self.image_px, self.image_px), self.image_channels)

    def sample(
        self, seeds: Sequence[int], sampler: SamplerName | None = None, ddim_steps: int | None = None
    ) -> np.ndarray:
        """Generate uint8 images, of shape (N, H, W) or (N, H, W, 3).

        Args:
            seeds: One per image. An image depends only on its seed, not on the rest of the batch.
            sampler: For a diffusion model, the sampler to use instead of its own.
            ddim_steps: For a diffusion model, the number of DDIM steps to use instead of its own.
        """
        raise NotImplementedError

    def predict_step(self, batch: Tensor) -> np.ndarray:
        """Generate one image per seed, as `sample` does.

        Args:
            batch: Integer seeds, of shape (N,).
        """
        if batch.ndim != 1 or batch.is_floating_point():
            raise InputError(
                f"{type(self).__name__}.predict_step takes integer seeds of shape (N,); "
                f"got {batch.dtype} of shape {tuple(batch.shape)}"
            )
        return self.sample(batch.tolist())
