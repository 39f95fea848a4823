"""The optimiser, its learning-rate schedule, and the exponential moving average (EMA) of the weights."""

import math

import torch
from lightning import LightningModule
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch.optim.swa_utils import get_ema_multi_avg_fn

MAX_WARMUP_STEPS = 100


def create_adamw_with_cosine(
    module: LightningModule, learning_rate: float, weight_decay: float
) -> OptimizerLRSchedulerConfig:
    """Return AdamW with a linear warm-up and a cosine decay to 5%. If training has no end, the rate does not decay.

    Args:
        module: The model. Its Trainer's `max_steps` or `max_epochs` gives the length of the schedule.
        learning_rate: The peak rate.
        weight_decay: AdamW's weight decay.
    """
    total_steps = module.trainer.estimated_stepping_batches
    total_steps = total_steps if total_steps > 0 else math.inf  # -1 for epochs of a loader with no length
    warmup_steps = max(1, min(total_steps, 15 * MAX_WARMUP_STEPS) // 15)

    def get_factor(step: int) -> float:
        return min(1, (step + 1) / warmup_steps) * (0.05 + 0.95 * (1 + math.cos(math.pi * step / total_steps)) / 2)

    is_fused = not module.trainer.gradient_clip_val  # in mixed precision, Lightning cannot clip for a fused optimiser
    optimizer = torch.optim.AdamW(module.parameters(), learning_rate, weight_decay=weight_decay, fused=is_fused)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, get_factor)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def create_ema_callback(device: torch.device | None = None, max_decay: float = 0.999) -> WeightAveraging:
    """Return an EMA whose decay warms up. With a fixed decay, a short run would keep much of its initial weights.

    Args:
        device: Where to keep the average. By default the CPU, since Lightning copies the model before moving it.
        max_decay: The decay after the warm-up.
    """

    def update_average(averages: list[torch.Tensor], currents: list[torch.Tensor], count: torch.Tensor | int) -> None:
        decay = min(max_decay, (1 + int(count)) / (10 + int(count)))
        # A decay of 0 copies the integer counters.
        get_ema_multi_avg_fn(decay if averages[0].is_floating_point() else 0)(averages, currents, count)

    return WeightAveraging(device, multi_avg_fn=update_average)
