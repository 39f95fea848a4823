"""The diffusers pipeline of an exported diffusion model. This file is copied into it, and needs no syn2real."""

from typing import Any

import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DModel
from diffusers.pipelines.pipeline_utils import DiffusionPipeline, ImagePipelineOutput
from diffusers.utils.torch_utils import randn_tensor


class SonarDiffusionPipeline(DiffusionPipeline):
    """Samples a UNet, and converts its normalised output to grey levels, which diffusers' own pipelines cannot.

    Args:
        unet: Predicts the velocity.
        scheduler: DDIM or DDPM.
        encoding: `steps`; then `mean` and `gain`, or for inpainting `classes`, `gain` and `margin_px`.
    """

    unet: Any
    scheduler: Any

    def __init__(self, unet: UNet2DModel, scheduler: DDIMScheduler, encoding: dict | None = None) -> None:
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)
        self.register_to_config(encoding=encoding)

    @torch.no_grad()
    def __call__(
        self,
        batch_size: int = 1,
        generator: torch.Generator | list[torch.Generator] | None = None,
        num_inference_steps: int | None = None,
        output_type: str = "pil",
        **conditioning: Any,
    ) -> ImagePipelineOutput:
        """Generate images.

        Args:
            batch_size: Number of images, for an unconditional model.
            generator: One per image. With `manual_seed(N)`, the image is the one that syn2real gives for seed N.
            num_inference_steps: By default, the model's.
            output_type: "pil", or "np" for floats from 0 to 1 of shape (N, H, W, C).
            conditioning: For inpainting: uint8 `patches`, boolean `highlights` and `shadows`, all (N, H, W), and
                `class_indices`, (N,).
        """
        encoding = self.config["encoding"]
        steps = num_inference_steps or encoding["steps"]
        if "classes" in encoding:
            levels = self._inpaint(generator, steps, **conditioning)[..., None]
        else:
            shape = batch_size, self.unet.config.out_channels, *self.unet.config.sample_size
            values = self._denoise(lambda noisy, timestep: self.unet(noisy, timestep), shape, generator, steps)
            values = (values / encoding["gain"] + encoding["mean"]).clamp(-1, 1)
            levels = ((values + 1) * 127.5).round().permute(0, 2, 3, 1).cpu().numpy()
        return ImagePipelineOutput(self.numpy_to_pil(levels / 255) if output_type == "pil" else levels / 255)

    def _denoise(self, predict: Any, shape: tuple[int, ...], generator: Any, steps: int) -> torch.Tensor:
        self.scheduler.set_timesteps(steps)
        values = randn_tensor(shape, generator, self.device)
        for timestep in self.progress_bar(self.scheduler.timesteps):
            values = self.scheduler.step(predict(values, timestep).sample, timestep, values, generator=generator)[0]
        return values

    def _inpaint(
        self, generator: Any, steps: int, patches: Any, highlights: Any, shadows: Any, class_indices: Any
    ) -> np.ndarray:
        gain, margin = self.config["encoding"]["gain"], self.config["encoding"]["margin_px"]
        masks, amplitudes = np.zeros(patches.shape, bool), np.sqrt(patches.astype(np.float32))
        for mask, is_object in zip(masks, highlights | shadows, strict=True):
            rows, columns = (
                slice(max(0, axis.min() - margin), axis.max() + 1 + margin) for axis in is_object.nonzero()
            )
            mask[rows, columns] = True
        context = [max(1, amplitude[~mask].mean()) for amplitude, mask in zip(amplitudes, masks, strict=True)]
        levels = np.array(context, np.float32)[:, None, None]
        encoded = (gain * (amplitudes / levels - 1)).clip(max=2 * gain) * ~masks
        channels = torch.tensor(
            np.stack([encoded, masks, highlights, shadows], 1, dtype=np.float32), device=self.device
        )
        labels = torch.as_tensor(class_indices, device=self.device)
        values = self._denoise(
            lambda noisy, timestep: self.unet(torch.cat([noisy * channels[:, 1:2], channels], 1), timestep, labels),
            (len(patches), 1, *patches.shape[1:]),
            generator,
            steps,
        )
        decoded = ((values[:, 0].cpu().numpy() / gain + 1).clip(min=0) * levels) ** 2
        return np.where(masks, np.rint(decoded.clip(max=255)), patches)
