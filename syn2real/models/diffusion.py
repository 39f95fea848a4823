"""Diffusion: the training objective and samplers that DDPM and DDIM share, and the paper's unconditional model."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from diffusers import DDIMScheduler, DDPMScheduler, UNet2DModel
from diffusers.utils.torch_utils import randn_tensor
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.nn.functional import mse_loss

from syn2real.config import SamplerName
from syn2real.datamodules.base import BaseDataModule
from syn2real.models.base import UnconditionalGenerator
from syn2real.training.optim import create_adamw_with_cosine
from syn2real.transforms.tensors import images_to_tensor, tensor_to_images

TIMESTEPS = 1000
NoiseSchedule = dict[str, Any]
COSINE_SCHEDULE: NoiseSchedule = {"beta_schedule": "squaredcos_cap_v2"}
LINEAR_SCHEDULE: NoiseSchedule = {"beta_schedule": "linear", "beta_start": 1e-4, "beta_end": 0.02}  # the paper's
# Images are normalised to this standard deviation. Sonar chips have so little contrast that, unnormalised, the noise
# would dominate at most timesteps.
NORMALIZED_STD = 0.7


class UnconditionalDiffusion(UnconditionalGenerator):
    """The paper's diffusion model (Eq. 1 to 3): an unconditional UNet, sampled by DDPM or DDIM.

    Args:
        image_px: Side of the images.
        image_channels: 1 for sonar, or 3 for RGB photographs.
        channels: Width of each UNet level, finest first, in multiples of 8.
        learning_rate: Peak of the AdamW schedule.
        mean: Mean of the training images, on a scale from -1 to 1. `from_datamodule` measures it.
        std: Their standard deviation. `from_datamodule` measures it.
        sampler: The default sampler.
        ddim_steps: The default number of DDIM steps, a divisor of 1000.
        weight_decay: AdamW's weight decay.
    """

    def __init__(
        self,
        image_px: int = 64,
        image_channels: int = 1,
        channels: Sequence[int] = (16, 32, 64, 112),
        learning_rate: float = 2e-3,
        mean: float = 0.0,
        std: float = NORMALIZED_STD,
        sampler: SamplerName = "ddim",
        ddim_steps: int = 50,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(image_px, image_channels, learning_rate)
        self.mean, self.gain = mean, NORMALIZED_STD / max(std, 0.01)
        self.sampler, self.ddim_steps, self.weight_decay = sampler, ddim_steps, weight_decay
        self.scheduler = create_scheduler(LINEAR_SCHEDULE)
        self.unet = create_unet(image_channels, image_channels, channels)
        self.unet.to(memory_format=torch.channels_last)  # a training step takes 25% less time on a CPU

    @classmethod
    def from_datamodule(cls, datamodule: BaseDataModule, **hparams: Any) -> Self:
        """Create a model for a DataModule's image size, channels, mean and standard deviation.

        Args:
            datamodule: A SonarDataModule or SUIMDataModule.
            hparams: Constructor parameters, which take precedence.
        """
        datamodule.build_datasets(datamodule.fit_input_spec("generation"))
        std, mean = map(float, torch.std_mean(images_to_tensor(datamodule.train_dataset.images)))
        return super().from_datamodule(datamodule, **{"mean": mean, "std": std} | hparams)

    def forward(self, noisy: Tensor, timesteps: Tensor) -> Tensor:
        """Predict the velocity (Salimans and Ho, 2022), which has the shape of `noisy`.

        Args:
            noisy: Normalised images with noise, of shape (N, image_channels, H, W).
            timesteps: From 0 to 999: a scalar, or of shape (N,).
        """
        return self.unet(noisy, timesteps).sample

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        """Return AdamW with a warm-up and a cosine decay over the Trainer's steps."""
        return create_adamw_with_cosine(self, self.learning_rate, self.weight_decay)

    def training_step(self, batch: Tensor) -> Tensor:
        """Return and log `train/loss`.

        Args:
            batch: Images from -1 to 1.
        """
        return self._log_loss("train", batch, None)

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        """Log `validation/loss`.

        Args:
            batch: Images from -1 to 1.
            batch_idx: Seeds the noise, so that the loss changes only with the weights.
        """
        self._log_loss("validation", batch, batch_idx)

    def test_step(self, batch: Tensor, batch_idx: int) -> None:
        """Log `test/loss`.

        Args:
            batch: Images from -1 to 1.
            batch_idx: Seeds the noise.
        """
        self._log_loss("test", batch, batch_idx)

    def sample(
        self, seeds: Sequence[int], sampler: SamplerName | None = None, ddim_steps: int | None = None
    ) -> np.ndarray:
        """Generate uint8 images, of shape (N, H, W) or (N, H, W, 3).

        Args:
            seeds: One per image. An image depends only on its seed, not on the rest of the batch.
            sampler: By default, the model's.
            ddim_steps: By default, the model's.
        """
        shape = self.image_channels, self.image_px, self.image_px
        values = run_reverse_process(
            self, LINEAR_SCHEDULE, shape, seeds, sampler or self.sampler, ddim_steps or self.ddim_steps, self.device
        )
        return tensor_to_images(values / self.gain + self.mean)

    def _log_loss(self, stage: str, batch: Tensor, seed: int | None) -> Tensor:
        clean = (batch - self.mean) * self.gain
        noise, timesteps = sample_noise(clean, seed)
        velocity = self(self.scheduler.add_noise(clean, noise, timesteps), timesteps)
        loss = mse_loss(velocity, self.scheduler.get_velocity(clean, noise, timesteps))
        self.log(f"{stage}/loss", loss, batch_size=len(batch), sync_dist=stage == "train")
        return loss


def create_scheduler(schedule: NoiseSchedule, sampler: SamplerName = "ddpm") -> Any:
    """Return a diffusers scheduler for velocity prediction.

    Args:
        schedule: The beta schedule.
        sampler: Which scheduler class to use. Both add noise in the same way.
    """
    return {"ddim": DDIMScheduler, "ddpm": DDPMScheduler}[sampler](
        TIMESTEPS,
        # With epsilon prediction, DDIM samples of a briefly trained network saturate or stay noisy.
        prediction_type="v_prediction",
        timestep_spacing="trailing",  # the default starts a short DDIM run well below the last timestep
        clip_sample=False,
        **schedule,
    )


def create_unet(in_channels: int, out_channels: int, widths: Sequence[int], **options: Any) -> Any:
    """Return a diffusers UNet with one residual block per level.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        widths: Channels of each level, finest first, in multiples of 8.
        options: Further parameters of UNet2DModel.
    """
    return UNet2DModel(
        in_channels=in_channels,
        out_channels=out_channels,
        block_out_channels=tuple(widths),
        down_block_types=("DownBlock2D",) * len(widths),
        up_block_types=("UpBlock2D",) * len(widths),
        layers_per_block=1,
        norm_num_groups=8,
        **options,
    )


def sample_noise(clean: Tensor, seed: int | None) -> tuple[Tensor, Tensor]:
    """Return Gaussian noise and timesteps for a batch. Timesteps are stratified, which reduces gradient variance.

    Args:
        clean: The batch, which gives the shape and the device.
        seed: None uses torch's global generator.
    """
    rng = None if seed is None else torch.Generator().manual_seed(seed)
    noise = torch.randn(clean.shape, generator=rng)
    fractions = (torch.arange(len(clean)) + torch.rand(len(clean), generator=rng)) / len(clean)
    return noise.to(clean.device), (fractions * TIMESTEPS).long().clamp(max=TIMESTEPS - 1).to(clean.device)


@torch.no_grad()
def run_reverse_process(
    predict_velocity: Callable[[Tensor, Tensor], Tensor],
    schedule: NoiseSchedule,
    shape: tuple[int, ...],
    seeds: Sequence[int],
    sampler: SamplerName,
    ddim_steps: int,
    device: torch.device,
) -> Tensor:
    """Denoise one image per seed.

    Args:
        predict_velocity: The network, as a function of the noisy images and the timestep.
        schedule: The beta schedule that it was trained with.
        shape: (C, H, W) of one image.
        seeds: An image depends only on its seed, not on the rest of the batch.
        sampler: DDPM takes all 1,000 steps.
        ddim_steps: Number of steps for DDIM.
        device: The network's device.
    """
    scheduler = create_scheduler(schedule, sampler)
    scheduler.set_timesteps(ddim_steps if sampler == "ddim" else TIMESTEPS)
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    images = randn_tensor((len(seeds), *shape), generators, device)
    for timestep in scheduler.timesteps:
        images = scheduler.step(predict_velocity(images, timestep), timestep, images, generator=generators).prev_sample
    return images
