"""Inpainting of validation patches, and the KID of the results against real training patches."""

from collections.abc import Callable

import numpy as np
import torch
from harness import DEVICE, BenchmarkContext, Result, count_flops, measure_median_seconds, to_contiguous_format
from inpainting_step import sample_patches

from syn2real.datamodules.sonar import collate_patches
from syn2real.metrics.features import FeatureNetwork, compute_kid
from syn2real.models import InpaintingDiffusion
from syn2real.models.diffusion import COSINE_SCHEDULE, create_scheduler
from syn2real.models.loading import load_module
from syn2real.transforms.patches import Patch

SAMPLE_COUNT = 256
BATCH_SIZE = 256 if DEVICE.type == "cuda" else 32
BASELINE_DDIM_STEPS = 50

InpaintFunction = Callable[[list[Patch], list[int]], list[np.ndarray]]


def measure_syn2real(context: BenchmarkContext) -> Result:
    model = load_module(context.train_model("ddim"))
    return _measure_inpainting(context, model, model.inpaint)


def measure_baseline(context: BenchmarkContext) -> Result:
    model = to_contiguous_format(load_module(context.train_model("ddim")))
    scheduler = create_scheduler(COSINE_SCHEDULE, "ddim")
    scheduler.set_timesteps(BASELINE_DDIM_STEPS)

    @torch.no_grad()
    def inpaint(patches: list[Patch], seeds: list[int]) -> list[np.ndarray]:
        clean, conditioning, labels = (tensor.to(DEVICE) for tensor in collate_patches(model.classes, patches))
        noise = [torch.randn(clean.shape[1:], generator=torch.manual_seed(seed)) for seed in seeds]
        images = torch.stack(noise).to(DEVICE)
        for timestep in scheduler.timesteps:
            images = scheduler.step(model(images, timestep, conditioning, labels), timestep, images).prev_sample
        return [patch.fill_mask(values[0]) for patch, values in zip(patches, images.cpu().numpy(), strict=True)]

    return _measure_inpainting(context, model, inpaint)


def _measure_inpainting(context: BenchmarkContext, model: InpaintingDiffusion, inpaint: InpaintFunction) -> Result:
    patches = sample_patches(context, model, "validation", SAMPLE_COUNT)
    images_by_seed: dict[int, np.ndarray] = {}

    def inpaint_all_patches() -> None:
        for start in range(0, SAMPLE_COUNT, BATCH_SIZE):
            seeds = list(range(start, start + BATCH_SIZE))
            images_by_seed.update(zip(seeds, inpaint(patches[start : start + BATCH_SIZE], seeds), strict=True))

    flop_count = count_flops(lambda: inpaint(patches[:2], [0, 1])) / 2
    repeat_count, warmup_count = (3, 1) if DEVICE.type == "cuda" else (1, 0)
    seconds = measure_median_seconds(inpaint_all_patches, repeat_count, warmup_count)

    network, rng = FeatureNetwork("timm_inception"), np.random.default_rng(0)
    real_images = [patch.pixels for patch in sample_patches(context, model, "train", SAMPLE_COUNT)]
    features = [network(np.array(images))[0].double() for images in (list(images_by_seed.values()), real_images)]
    # Halves sampled without replacement have the variance of new full-size sets, and keep the estimate unbiased.
    half_kids = [
        compute_kid(*(rows[rng.permutation(SAMPLE_COUNT)[: SAMPLE_COUNT // 2].tolist()] for rows in features))
        for _ in range(200)
    ]
    low, high = np.percentile(half_kids, [2.5, 97.5])
    return Result(seconds / SAMPLE_COUNT, f"KID {compute_kid(*features):.4f} ({low:.4f} to {high:.4f})", flop_count)
