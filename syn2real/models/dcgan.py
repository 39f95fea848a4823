"""The paper's DCGAN, after Radford, Metz and Chintala (2015)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor, nn
from torch.nn.functional import softplus

from syn2real.config import SamplerName
from syn2real.errors import InputError
from syn2real.models.base import UnconditionalGenerator
from syn2real.transforms.tensors import tensor_to_images

LATENT_SIZE = 100


class DCGAN(UnconditionalGenerator):
    """A DCGAN that generates unlabelled square images.

    Args:
        image_px: Side of the images. It must be a multiple of 2 ** len(channels).
        image_channels: 1 for sonar, or 3 for RGB photographs.
        channels: Width of each level of both networks, finest first.
        learning_rate: Adam's constant rate, for both networks.
    """

    def __init__(
        self,
        image_px: int = 64,
        image_channels: int = 1,
        channels: Sequence[int] = (64, 128, 256, 512),
        learning_rate: float = 2e-4,
    ) -> None:
        super().__init__(image_px, image_channels, learning_rate)
        self.automatic_optimization = False
        coarsest_px, remainder = divmod(image_px, 2 ** len(channels))
        if remainder:
            raise InputError(
                f"DCGAN: image_px must be a multiple of {2 ** len(channels)} for {len(channels)} levels; got {image_px}"
            )
        self.generator = _build_generator(image_channels, channels, coarsest_px)
        self.discriminator = _build_discriminator(image_channels, channels, coarsest_px)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.BatchNorm2d):
                nn.init.normal_(layer.weight, float(isinstance(layer, nn.BatchNorm2d)), 0.02)

    def forward(self, latents: Tensor) -> Tensor:
        """Return images from -1 to 1, of shape (N, image_channels, image_px, image_px).

        Args:
            latents: Standard normal vectors, of shape (N, 100).
        """
        return self.generator(latents.reshape(-1, LATENT_SIZE, 1, 1))

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return one Adam optimiser for the generator and one for the discriminator."""
        networks = self.generator, self.discriminator
        return [torch.optim.Adam(network.parameters(), self.learning_rate, betas=(0.5, 0.999)) for network in networks]

    def training_step(self, batch: Tensor) -> Tensor:
        """Update the discriminator, then the generator.

        Args:
            batch: Real images from -1 to 1.
        """
        optimizers: Any = self.optimizers()
        # The discriminator's optimiser is unwrapped, or `global_step` would advance twice per batch.
        generator_optimizer, discriminator_optimizer = optimizers[0], optimizers[1].optimizer
        fake = self(torch.randn(len(batch), LATENT_SIZE).to(self.device))
        discriminator_loss = self._compute_discriminator_loss(batch, fake.detach())
        self._step_optimizer(discriminator_optimizer, discriminator_loss)
        loss = softplus(-self.discriminator(fake)).mean()  # -log D(G(z))
        self._step_optimizer(generator_optimizer, loss)
        losses = {"train/loss": loss, "train/discriminator_loss": discriminator_loss}
        self.log_dict(losses, batch_size=len(batch), sync_dist=True)
        return loss.detach()

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        """Log `validation/discriminator_loss`.

        Args:
            batch: Real images from -1 to 1.
            batch_idx: Seeds the generated images.
        """
        self._log_discriminator_loss("validation", batch, batch_idx)

    def test_step(self, batch: Tensor, batch_idx: int) -> None:
        """Log `test/discriminator_loss`.

        Args:
            batch: Real images from -1 to 1.
            batch_idx: Seeds the generated images.
        """
        self._log_discriminator_loss("test", batch, batch_idx)

    @torch.no_grad()
    def sample(
        self, seeds: Sequence[int], sampler: SamplerName | None = None, ddim_steps: int | None = None
    ) -> np.ndarray:
        """Generate uint8 images, of shape (N, H, W) or (N, H, W, 3).

        Args:
            seeds: One per image. An image depends only on its seed, not on the rest of the batch.
            sampler: Ignored: a GAN generates in one pass.
            ddim_steps: Ignored.
        """
        was_training = self.generator.training
        self.generator.eval()  # batch statistics would make an image depend on the rest of the batch
        try:
            return tensor_to_images(self._generate(seeds))
        finally:
            self.generator.train(was_training)

    def _generate(self, seeds: Sequence[int]) -> Tensor:
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        return self(randn_tensor((len(seeds), LATENT_SIZE), generators, self.device))

    def _log_discriminator_loss(self, stage: str, real: Tensor, batch_index: int) -> None:
        fake = self._generate(range(batch_index * len(real), (batch_index + 1) * len(real)))
        self.log(f"{stage}/discriminator_loss", self._compute_discriminator_loss(real, fake), batch_size=len(real))

    def _compute_discriminator_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        """-log D(x) - log(1 - D(G(z)))"""
        return softplus(-self.discriminator(real)).mean() + softplus(self.discriminator(fake)).mean()

    def _step_optimizer(self, optimizer: Any, loss: Tensor) -> None:
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()


def _build_generator(image_channels: int, widths: Sequence[int], coarsest_px: int) -> nn.Module:
    layers: list[nn.Module] = [nn.ConvTranspose2d(LATENT_SIZE, widths[-1], coarsest_px, bias=False)]
    for coarse, fine in pairwise([*reversed(widths), image_channels]):
        layers += [nn.BatchNorm2d(coarse), nn.ReLU(), nn.ConvTranspose2d(coarse, fine, 4, 2, 1, bias=False)]
    return nn.Sequential(*layers, nn.Tanh())


def _build_discriminator(image_channels: int, widths: Sequence[int], coarsest_px: int) -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(image_channels, widths[0], 4, 2, 1, bias=False), nn.LeakyReLU(0.2)]
    for fine, coarse in pairwise(widths):
        layers += [nn.Conv2d(fine, coarse, 4, 2, 1, bias=False), nn.BatchNorm2d(coarse), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, coarsest_px, bias=False))
