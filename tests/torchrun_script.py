"""A script for torchrun. It trains each model, and each rank saves its own statistics to `<class name>-<rank>.pt`."""

import sys
from contextlib import nullcontext

import pytest
import torch
from lightning import Callback
from processes import EXPERIMENTS, TINY
from speedups import copy_stores_from_template, reduce_evaluation

from syn2real.cli import main
from syn2real.commands import train, training_job
from syn2real.training import distributed, fit


class RankRecorder(Callback):
    def __init__(self):
        self.statistics = {"seeds": [], "batch_sizes": [], "losses": [], "validation_example_count": 0}

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.statistics["seeds"].append(torch.initial_seed() % 2**32)
        self.statistics["batch_sizes"].append(get_batch_size(batch))
        self.statistics["losses"].append(float(outputs["loss"]))
        self.statistics["weights"] = torch.cat([value.detach().flatten() for value in module.parameters()])

    def on_validation_batch_end(self, trainer, module, outputs, batch, index):
        self.statistics["validation_example_count"] += get_batch_size(batch)

    def on_train_end(self, trainer, module):
        torch.save(self.statistics, f"{type(module).__name__}-{trainer.global_rank}.pt")


def get_batch_size(batch):
    return len(batch[0] if isinstance(batch, tuple) else batch)


if __name__ == "__main__":
    fit.LearningRateMonitor, training_job.VALIDATION_COUNT = RankRecorder, 1
    reduce_evaluation(patch := pytest.MonkeyPatch())
    copy_stores_from_template(patch)
    options = [*TINY, "--data", sys.argv[1], "--generator.steps", "4", "--generator.batch_size", "4"]
    with distributed.launch_distributed(1) as context:  # one process group for all three models, as in `run`
        train.launch_distributed = lambda _: nullcontext(context)
        for name in ("ddim", "dcgan", "mask_rcnn"):
            assert main(["train", str(EXPERIMENTS / f"{name}.yaml"), *options]) == 0
