"""Unconditional generators trained on the same chips for a fixed time: KID against held-out chips, and memorization."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DDIMScheduler, DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel
from harness import DEVICE, BenchmarkContext, Result
from torch.nn.functional import mse_loss

from syn2real.datamodules.images import ImageArrays, stack_object_crops
from syn2real.datasets.images import write_png
from syn2real.metrics.features import FeatureNetwork, compute_kid
from syn2real.metrics.generative import find_nearest_neighbors
from syn2real.models.loading import load_module
from syn2real.transforms.preprocessing import PreprocessingConfig, SceneSampler
from syn2real.transforms.tensors import images_to_tensor, tensor_to_images
from syn2real.visualization.images import draw_chip_grid

SAMPLE_COUNT, IMAGE_PX, OBJECT_PX, BATCH_SIZE, DDIM_STEPS = 48, 64, 20, 16, 50


def measure_syn2real(context: BenchmarkContext) -> Result:
    overrides = {"dataset.train_objects": None, "quality.monitored_samples": 4}
    checkpoint, seconds = context.train_within_budget("paper_ddim", "generator", **overrides)
    samples = load_module(checkpoint).sample(range(SAMPLE_COUNT), "ddim", DDIM_STEPS)
    return Result(seconds, f"{checkpoint.step} steps: {_evaluate_samples(context, samples, 'syn2real')}")


def measure_baseline(context: BenchmarkContext) -> Result:
    """Run the recipe of diffusers' train_unconditional.py, with a tenth of the time as warm-up instead of 500 steps."""
    torch.manual_seed(0)
    chips = images_to_tensor(ImageArrays.from_scenes(context.load_dataset(), IMAGE_PX, OBJECT_PX).train).to(DEVICE)
    unet: Any = UNet2DModel(
        IMAGE_PX,
        1,
        1,
        layers_per_block=2,
        block_out_channels=(128, 128, 256, 256, 512, 512),
        down_block_types=(*["DownBlock2D"] * 4, "AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D", *["UpBlock2D"] * 4),
    )
    unet.to(DEVICE)
    ema = EMAModel(unet.parameters(), use_ema_warmup=True, inv_gamma=1.0, power=0.75)
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-4, (0.95, 0.999), weight_decay=1e-6)
    scheduler: Any = DDPMScheduler()
    start_time, step_count = time.perf_counter(), 0
    while (progress := (time.perf_counter() - start_time) / context.baseline_budget_s) < 1:
        cosine_decay = (1 + math.cos(math.pi * (progress - 0.1) / 0.9)) / 2
        optimizer.param_groups[0]["lr"] = 1e-4 * min(10 * progress, cosine_decay)
        clean = chips[torch.randperm(len(chips))[:BATCH_SIZE]]
        clean = torch.where(torch.rand(len(clean), 1, 1, 1, device=DEVICE) < 0.5, clean, clean.flip(2))
        noise, timesteps = torch.randn_like(clean), torch.randint(1000, (len(clean),), device=DEVICE)
        optimizer.zero_grad()
        mse_loss(unet(scheduler.add_noise(clean, noise, timesteps), timesteps).sample, noise).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        ema.step(unet.parameters())
        step_count += 1
    seconds = time.perf_counter() - start_time

    ema.copy_to(unet.parameters())
    # 1,000 DDPM steps would take hours on a CPU. DDIM with eta 1 is the same sampler with fewer steps.
    sampler = DDIMScheduler.from_config(scheduler.config)
    sampler.set_timesteps(DDIM_STEPS)
    images = torch.randn(SAMPLE_COUNT, 1, IMAGE_PX, IMAGE_PX, device=DEVICE)
    with torch.no_grad():
        for timestep in sampler.timesteps:
            noise = unet.eval()(images, timestep).sample
            images = sampler.step(noise, timestep, images, eta=1.0, use_clipped_model_output=True).prev_sample
    return Result(seconds, f"{step_count} steps: {_evaluate_samples(context, tensor_to_images(images), 'baseline')}")


def _evaluate_samples(context: BenchmarkContext, samples: np.ndarray, name: str) -> str:
    """Write a grid to `samples-<name>.png`, and return a summary of the KID and the number of memorized samples."""
    write_png(Path(f"samples-{name}.png"), draw_chip_grid(samples, 8))
    dataset, network = context.load_dataset(), FeatureNetwork("timm_inception")
    real = ImageArrays.from_scenes(dataset, IMAGE_PX, OBJECT_PX)
    test_sampler = SceneSampler(dataset.get_split("test"), PreprocessingConfig.from_scenes(dataset, OBJECT_PX))
    held_out = np.concatenate([real.validation, stack_object_crops(test_sampler, IMAGE_PX)])
    reference = network(held_out)[0].double()
    sample_kid, train_kid = (compute_kid(network(images)[0].double(), reference) for images in (samples, real.train))
    max_real_similarity = find_nearest_neighbors(real.validation, real.train)[0].max()
    copy_count = (find_nearest_neighbors(samples, real.train)[0] > max_real_similarity).sum()
    return f"KID {sample_kid:.3f} (training chips {train_kid:.3f}), {copy_count} of {len(samples)} copied"
