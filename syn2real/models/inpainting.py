"""A diffusion model that inpaints an object of a given class and shape into a patch of seabed."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor

from syn2real.config import SamplerName
from syn2real.datamodules.base import BaseDataModule, InputSpec
from syn2real.datamodules.sonar import InpaintingBatch, PatchBatch, stack_conditioning
from syn2real.models.base import BaseModule
from syn2real.models.diffusion import COSINE_SCHEDULE, create_scheduler, create_unet, run_reverse_process, sample_noise
from syn2real.training.optim import create_adamw_with_cosine
from syn2real.transforms.patches import Patch
from syn2real.transforms.preprocessing import PreprocessingConfig

CONDITIONING_CHANNELS = 4  # the context, the inpainting mask, the highlight mask and the shadow mask


class InpaintingDiffusion(BaseModule):
    """A UNet conditioned on a class, a highlight, a shadow and the surrounding seabed. Its samples need no labelling.

    Args:
        classes: Class names.
        preprocessing: How scenes are scaled and mirrored. By default they are not scaled. `from_datamodule` fits it.
        patch_size: Width and height of a patch, in multiples of 16 pixels. `from_datamodule` fits it.
        channels: Width of each UNet level, finest first, in multiples of 8.
        learning_rate: Peak of the AdamW schedule.
        sampler: The default sampler.
        ddim_steps: The default number of DDIM steps, a divisor of 1000.
        weight_decay: AdamW's weight decay.
    """

    def __init__(
        self,
        classes: Sequence[str],
        preprocessing: Mapping[str, Any] | None = None,
        patch_size: Sequence[int] = (48, 32),
        channels: Sequence[int] = (16, 32, 48),
        learning_rate: float = 2e-3,
        sampler: SamplerName = "ddim",
        ddim_steps: int = 10,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.classes, self.patch_size, self.learning_rate = list(classes), (patch_size[0], patch_size[1]), learning_rate
        self.preprocessing = PreprocessingConfig.from_dict(preprocessing or {"scale": 1.0})
        self.sampler, self.ddim_steps, self.weight_decay = sampler, ddim_steps, weight_decay
        self.scheduler = create_scheduler(COSINE_SCHEDULE)
        self.unet = create_unet(
            1 + CONDITIONING_CHANNELS, 1, channels, add_attention=False, num_class_embeds=len(classes)
        )

    @classmethod
    def from_datamodule(cls, datamodule: BaseDataModule, **hparams: Any) -> Self:
        """Create a model for a DataModule's classes, scale and object sizes.

        Args:
            datamodule: A SonarDataModule.
            hparams: Constructor parameters, which take precedence.
        """
        input_spec = datamodule.fit_input_spec("inpainting")
        assert input_spec.preprocessing
        fitted: dict[str, Any] = {
            "classes": list(input_spec.classes),
            "preprocessing": input_spec.preprocessing.to_dict(),
            "patch_size": list(input_spec.size),
        }
        return cls(**fitted | hparams)

    @property
    def input_spec(self) -> InputSpec:
        """Batches of encoded patches, their conditioning and their class indices."""
        return InputSpec("inpainting", self.patch_size, 1, tuple(self.classes), self.preprocessing)

    def forward(self, noisy: Tensor, timesteps: Tensor, conditioning: Tensor, labels: Tensor) -> Tensor:
        """Predict the velocity (Salimans and Ho, 2022), which has the shape of `noisy`.

        Args:
            noisy: Encoded patches with noise, of shape (N, 1, H, W).
            timesteps: From 0 to 999: a scalar, or of shape (N,).
            conditioning: The context, inpainting mask, highlight mask and shadow mask, of shape (N, 4, H, W).
            labels: Indices into `classes`, of shape (N,).
        """
        inpainting_mask = conditioning[:, 1:2]  # the output outside it is untrained, so it must not be fed back
        return self.unet(torch.cat([noisy * inpainting_mask, conditioning], 1), timesteps, labels).sample

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        """Return AdamW with a warm-up and a cosine decay over the Trainer's steps."""
        return create_adamw_with_cosine(self, self.learning_rate, self.weight_decay)

    def training_step(self, batch: InpaintingBatch) -> Tensor:
        """Return and log `train/loss`, the mean squared error inside the inpainting mask.

        Args:
            batch: Encoded patches, their conditioning and their class indices.
        """
        return self._log_loss("train", batch, None)

    def validation_step(self, batch: InpaintingBatch, batch_idx: int) -> None:
        """Log `validation/loss`.

        Args:
            batch: As in `training_step`.
            batch_idx: Seeds the noise, so that the loss changes only with the weights.
        """
        self._log_loss("validation", batch, batch_idx)

    def test_step(self, batch: InpaintingBatch, batch_idx: int) -> None:
        """Log `test/loss`.

        Args:
            batch: As in `training_step`.
            batch_idx: Seeds the noise.
        """
        self._log_loss("test", batch, batch_idx)

    def predict_step(self, batch: PatchBatch, batch_idx: int) -> np.ndarray:
        """Return the patches with a new object in place of each real one, as a uint8 array of shape (N, H, W).

        Args:
            batch: Patches around real objects.
            batch_idx: Seeds the noise.
        """
        seeds = np.random.default_rng([self.global_rank, batch_idx]).integers(2**62, size=len(batch.patches)).tolist()
        return np.stack(self.inpaint(batch.patches, seeds))

    def inpaint(
        self,
        patches: list[Patch],
        seeds: Sequence[int],
        sampler: SamplerName | None = None,
        ddim_steps: int | None = None,
    ) -> list[np.ndarray]:
        """Return each patch's uint8 pixels, with its inpainting mask filled.

        Args:
            patches: Patches of one size.
            seeds: One per patch. A result does not depend on the rest of the batch.
            sampler: By default, the model's.
            ddim_steps: By default, the model's.
        """
        conditioning, labels = (values.to(self.device) for values in stack_conditioning(self.classes, patches))
        samples = run_reverse_process(
            lambda noisy, timestep: self(noisy, timestep, conditioning, labels),
            COSINE_SCHEDULE,
            (1, *patches[0].pixels.shape),
            seeds,
            sampler or self.sampler,
            ddim_steps or self.ddim_steps,
            self.device,
        )
        return [patch.fill_mask(values[0]) for patch, values in zip(patches, samples.cpu().numpy(), strict=True)]

    def _log_loss(self, stage: str, batch: InpaintingBatch, seed: int | None) -> Tensor:
        clean, conditioning, labels = batch
        noise, timesteps = sample_noise(clean, seed)
        velocity = self(self.scheduler.add_noise(clean, noise, timesteps), timesteps, conditioning, labels)
        squared_error = (velocity - self.scheduler.get_velocity(clean, noise, timesteps)) ** 2
        inpainting_mask = conditioning[:, 1:2]
        loss = (squared_error * inpainting_mask).sum() / inpainting_mask.sum()
        self.log(f"{stage}/loss", loss, batch_size=len(clean), sync_dist=stage == "train")
        return loss
