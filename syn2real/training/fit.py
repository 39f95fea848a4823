"""One call of `Trainer.fit`, as a picklable task that rank 0 sends to the other ranks."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, LambdaCallback, LearningRateMonitor, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from syn2real.config import TrainerSettings
from syn2real.datamodules.base import BaseDataModule
from syn2real.training.callbacks import (
    LOG_EVERY_STEPS,
    CompilationCallback,
    FaultTolerantCheckpoint,
    ProgressCallback,
    ThroughputCallback,
    propagate_interrupts,
)
from syn2real.training.checkpoints import CheckpointMetadata, save_atomically
from syn2real.training.distributed import DistributedContext, ExternalClusterEnvironment
from syn2real.training.optim import create_ema_callback
from syn2real.training.precision import has_bfloat16


@dataclass(frozen=True)
class FitTask:
    """Trains a model for a range of steps, with an EMA and fault-tolerant checkpoints.

    Attributes:
        module: The model.
        datamodule: Its data, with the datasets built.
        steps: The optimiser steps that remain.
        checkpoint_path: Written during training, and resumed from if `steps` does not start at 0.
        seed: Seed of the noise in each step.
        metadata: Stored in the checkpoint.
        logger: Receives the losses and the learning rate.
        validation_count: Number of validations in the whole run, unless `settings` give an interval.
        settings: The `trainer` settings.
        callbacks: The user's own.
    """

    module: LightningModule
    datamodule: BaseDataModule
    steps: range
    checkpoint_path: Path
    seed: int
    metadata: CheckpointMetadata
    logger: Logger
    validation_count: int
    settings: TrainerSettings = field(default_factory=TrainerSettings)
    callbacks: list[Callback] = field(default_factory=list)

    def __call__(self, context: DistributedContext, on_validation: Callable[[int], None] | None = None) -> None:
        """Run the task in this process.

        Args:
            context: This process's rank.
            on_validation: Called with the step at each validation before the last step, with the EMA weights loaded.
        """
        device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
        # A GAN's discriminator loss gives no gradient to the generator.
        has_unused_parameters = not self.module.automatic_optimization
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

        def on_validation_epoch_end(trainer: Trainer, _module: LightningModule) -> None:
            if on_validation and trainer.global_step < self.steps.stop:
                on_validation(trainer.global_step)
            context.wait_for_ranks()

        settings, batches_per_step = self.settings, self.settings.accumulate_grad_batches
        validation_steps = settings.val_check_interval or max(1, self.steps.stop // self.validation_count)
        optional_callbacks: list[Callback] = [CompilationCallback()] if settings.compile else []
        if settings.early_stopping_patience:
            patience = settings.early_stopping_patience
            optional_callbacks.append(
                EarlyStopping("validation/loss", patience=patience, check_on_train_epoch_end=False)
            )
        hardware_precision: Any = "bf16-mixed" if has_bfloat16(device) else "32-true"
        trainer = Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" and context.world_size == 1 else context.local_world_size,
            num_nodes=context.world_size // context.local_world_size,
            strategy=DDPStrategy(find_unused_parameters=has_unused_parameters) if context.world_size > 1 else "auto",
            # Every rank validates on all examples, and rank 0 logs: padded shards would count some examples twice.
            use_distributed_sampler=False,
            plugins=[ExternalClusterEnvironment(context), AtomicCheckpointIO()],
            precision=hardware_precision if settings.precision == "auto" else settings.precision,
            accumulate_grad_batches=batches_per_step,
            gradient_clip_val=settings.gradient_clip_val,
            max_steps=self.steps.stop,
            val_check_interval=validation_steps * batches_per_step,
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            logger=self.logger,
            log_every_n_steps=min(LOG_EVERY_STEPS, self.steps.stop),
            enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in self.callbacks),
            enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in self.callbacks),
            enable_model_summary=False,
            default_root_dir=self.checkpoint_path.parent,
            # The order matters: `on_validation` runs before the EMA is swapped out, and saving after it is updated.
            callbacks=[
                LambdaCallback(on_validation_epoch_end=on_validation_epoch_end),
                create_ema_callback(device, settings.ema_decay),
                ProgressCallback(f"Training the {self.metadata.kind}"),
                FaultTolerantCheckpoint(self.checkpoint_path, self.seed, self.metadata, context),
                LearningRateMonitor(),
                ThroughputCallback(self.datamodule.batch_size * batches_per_step),
                *optional_callbacks,
                *self.callbacks,
            ],
        )
        with propagate_interrupts():
            trainer.fit(
                self.module,
                self.datamodule.create_step_dataloader(self.steps, context.rank, context.world_size, batches_per_step),
                self.datamodule.val_dataloader(),
                ckpt_path=self.checkpoint_path if self.steps.start else None,
                weights_only=True,
            )


def compute_validation_loss(module: LightningModule, datamodule: BaseDataModule) -> dict[str, float]:
    """Return the `loss` of a model's present weights, in float32 on one device, or nothing if it logs none.

    Args:
        module: The model.
        datamodule: Its data, with the datasets built.
    """
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    trainer = Trainer(
        accelerator=module.device.type,
        devices=[module.device.index] if module.device.type == "cuda" else 1,
        plugins=[ExternalClusterEnvironment(DistributedContext())],
        logger=False,
        enable_progress_bar=False,
    )
    with propagate_interrupts():
        (metrics,) = trainer.validate(module, datamodule.val_dataloader(), verbose=False)
    return {"loss": metrics["validation/loss"]} if "validation/loss" in metrics else {}


class AtomicCheckpointIO(TorchCheckpointIO):
    """Saves atomically. Lightning's own plugin moves the file from the temporary directory, which may be a copy."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_atomically(checkpoint, Path(path))
