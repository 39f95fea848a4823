"""A training step of the default inpainting model."""

import numpy as np
import torch
from harness import DEVICE, BenchmarkContext, Result, compute_seconds_per_step, measure_eager_step, to_contiguous_format

from syn2real.config import Split
from syn2real.datamodules.sonar import collate_patches
from syn2real.models import InpaintingDiffusion
from syn2real.models.diffusion import sample_noise
from syn2real.models.loading import load_module
from syn2real.transforms.patches import Patch, PatchSampler
from syn2real.transforms.preprocessing import SceneSampler


def measure_syn2real(context: BenchmarkContext) -> Result:
    checkpoint = context.train_model("ddim")
    return Result(compute_seconds_per_step(checkpoint), f"{checkpoint.step} steps")


def measure_baseline(context: BenchmarkContext) -> Result:
    checkpoint = context.train_model("ddim")
    model = to_contiguous_format(load_module(checkpoint))
    patches = sample_patches(context, model, "train", checkpoint.settings.generator.batch_size)
    clean, conditioning, labels = (tensor.to(DEVICE) for tensor in collate_patches(model.classes, patches))
    inpainting_mask = conditioning[:, 1:2]

    def compute_loss() -> torch.Tensor:
        noise, timesteps = sample_noise(clean, None)
        velocity = model(model.scheduler.add_noise(clean, noise, timesteps), timesteps, conditioning, labels)
        squared_error = (velocity - model.scheduler.get_velocity(clean, noise, timesteps)) ** 2
        return (squared_error * inpainting_mask).sum() / inpainting_mask.sum()

    return measure_eager_step(model, compute_loss)


def sample_patches(context: BenchmarkContext, model: InpaintingDiffusion, split: Split, count: int) -> list[Patch]:
    scene_sampler = SceneSampler(context.load_dataset().get_split(split), model.preprocessing)
    patch_sampler = PatchSampler(scene_sampler, model.patch_size, model.preprocessing.has_fixed_shadow_direction)
    rng = np.random.default_rng(0)
    return [patch_sampler(rng) for _ in range(count)]
