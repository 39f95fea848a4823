"""A training step of the default Mask R-CNN."""

import torch
from harness import DEVICE, BenchmarkContext, Result, compute_seconds_per_step, measure_eager_step, to_contiguous_format
from lightning.pytorch.utilities import move_data_to_device

from syn2real.datamodules import SonarDataModule
from syn2real.models.loading import load_module


def measure_syn2real(context: BenchmarkContext) -> Result:
    checkpoint = context.train_model("mask_rcnn")
    return Result(compute_seconds_per_step(checkpoint), f"{checkpoint.step} steps")


def measure_baseline(context: BenchmarkContext) -> Result:
    checkpoint = context.train_model("mask_rcnn")
    detector, datamodule = to_contiguous_format(load_module(checkpoint)), SonarDataModule(context.load_dataset())
    datamodule.build_datasets(detector.input_spec)
    examples = [datamodule.train_dataset[index] for index in range(checkpoint.settings.detector.batch_size)]
    batch = move_data_to_device(datamodule.collate(examples), DEVICE)
    return measure_eager_step(detector, lambda: torch.stack([*detector.compute_losses(batch)[0].values()]).sum())
