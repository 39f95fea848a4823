"""Training a generator, with sample grids and metrics at each validation."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from syn2real.commands.generator_evaluation import SAMPLES_FILE, create_evaluator, crop_samples
from syn2real.commands.training_job import TrainingJob
from syn2real.datamodules.base import BaseDataModule
from syn2real.datamodules.sonar import SonarDataModule
from syn2real.datamodules.suim import SUIMDataModule
from syn2real.datasets.images import write_png
from syn2real.models.dcgan import DCGAN
from syn2real.models.diffusion import UnconditionalDiffusion
from syn2real.models.generation import SampleGenerator
from syn2real.models.inpainting import InpaintingDiffusion
from syn2real.models.loading import Generator, create_model, get_model_class
from syn2real.training.checkpoints import Checkpoint
from syn2real.training.fit import compute_validation_loss
from syn2real.visualization.images import arrange_grid, draw_chip_grid, enhance_for_display

GRID_PATCH_COUNT = 12


def train_generator(job: TrainingJob, with_metrics: bool = True) -> Path:
    """Train and register a generator, and return the path of its checkpoint.

    Args:
        job: The job. Whatever part of it is already complete is skipped.
        with_metrics: Whether to evaluate samples, which needs a feature network. False only suits an inpainting model.
    """
    settings, sample_count = job.settings.generator, job.settings.quality.monitored_samples
    datamodule_class = SUIMDataModule if job.dataset.is_optical else SonarDataModule
    datamodule = datamodule_class(job.dataset, image_px=settings.image_px, **job.datamodule_options)
    model = _create_generator(job, datamodule)
    datamodule.build_datasets(model.input_spec)
    object_px = datamodule.train_sampler.object_px if isinstance(datamodule, SonarDataModule) else None
    evaluator = (
        create_evaluator(job.dataset, job.settings) if with_metrics and not job.checkpoint_path.exists() else None
    )
    scores: dict[str, float] = {}
    caption = (
        "In threes: a real object, its masks, a sample" if settings.network == "painter" else "Unconditional samples"
    )
    with job.track(model, datamodule, object_px=object_px) as (run, metadata):

        def on_validation(step: int) -> None:
            if evaluator:
                generate_samples = SampleGenerator(model, job.dataset, 0, settings.sampler, settings.ddim_steps)
                start_time = time.perf_counter()
                samples = crop_samples(generate_samples(range(sample_count)), settings.image_px)
                speed = {
                    "seconds_per_image": (time.perf_counter() - start_time) / sample_count,
                    "batch_size": sample_count,
                }
                metrics = evaluator.compute_metrics(samples)
                run.log_metrics("monitor", metrics | speed, step)
                if (name := f"{evaluator.network.name}/kid") in metrics:
                    scores["kid"] = metrics[name]
            grid = (
                _draw_inpainting_grid(model, datamodule)
                if isinstance(model, InpaintingDiffusion)
                else draw_chip_grid(samples[:64], 8)
            )
            write_png(job.directory / SAMPLES_FILE, grid)
            run.log_image("samples", grid, step, caption)

        if not job.checkpoint_path.exists():
            checkpoint = job.fit(model, datamodule, run, metadata, on_validation)
            scores |= compute_validation_loss(model, datamodule)
            checkpoint.metadata = replace(checkpoint.metadata, scores={"validation": {"metrics": scores}})
            checkpoint.write(job.checkpoint_path)
        if validation := Checkpoint.read(job.checkpoint_path, "generator").metadata.scores.get("validation"):
            run.log_metrics("headline", {f"validation_{name}": value for name, value in validation["metrics"].items()})
        if (job.directory / SAMPLES_FILE).exists():
            run.show_image(job.directory / SAMPLES_FILE, caption)
    return job.checkpoint_path


def _create_generator(job: TrainingJob, datamodule: BaseDataModule) -> Generator:
    settings, model_class = job.settings.generator, get_model_class(job.settings, "generator")
    hparams: dict[str, Any] = {"learning_rate": settings.learning_rate}
    if issubclass(model_class, InpaintingDiffusion | UnconditionalDiffusion):
        hparams |= {"channels": settings.channels, "sampler": settings.sampler, "ddim_steps": settings.ddim_steps}
        hparams["weight_decay"] = settings.weight_decay
    elif issubclass(model_class, DCGAN):
        hparams["channels"] = settings.channels
    torch.manual_seed(job.settings.seed)
    model = create_model(job.settings, "generator", datamodule, **hparams)
    if job.initial:
        job.initial.load_initial_weights(model, job.settings)
    return model


def _draw_inpainting_grid(model: InpaintingDiffusion, datamodule: BaseDataModule) -> np.ndarray:
    """Draw each validation object beside its highlight and shadow masks and the model's inpainting of them."""
    indices = range(GRID_PATCH_COUNT)
    patches, cells = [datamodule.validation_dataset.dataset[index] for index in indices], []
    for patch, inpainted in zip(patches, model.inpaint(patches, indices), strict=True):
        masks = np.select([patch.highlight, patch.shadow], [255, 0], 80)
        white = max(1.0, float(patch.pixels.max()))
        cell = np.hstack(
            [
                enhance_for_display(patch.pixels, white),
                enhance_for_display(masks, 255),
                enhance_for_display(inpainted, white),
            ]
        )
        cells.append(cv2.resize(cell, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST))
    return arrange_grid(cells, 3)
