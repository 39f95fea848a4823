"""Lightning callbacks for progress, checkpoints and signals."""

import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning import Callback, LightningModule, Trainer

from syn2real.console import print_message, track_progress
from syn2real.errors import InputError
from syn2real.training.checkpoints import METADATA_KEY, CheckpointMetadata
from syn2real.training.distributed import DistributedContext

SAVE_EVERY_STEPS, LOG_EVERY_STEPS = 100, 20
RANK_SEED_STRIDE = 2_654_435_761  # torch's generator uses only the low 32 bits of a seed


class ProgressCallback(Callback):
    """A progress bar over all steps, with the latest loss.

    Args:
        description: The text before the bar.
    """

    def __init__(self, description: str) -> None:
        self.description = description

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        steps = {"total": trainer.max_steps, "initial": trainer.global_step, "unit": " steps"}
        self.bar = track_progress(None, self.description, disable=not trainer.is_global_zero, **steps)
        self.step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        self.bar.set_postfix(loss=f"{float(outputs['loss']):.3f}", refresh=False)
        self.bar.update(trainer.global_step - self.step)
        self.step = trainer.global_step

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "bar"):
            self.bar.close()


class ThroughputCallback(Callback):
    """Logs training examples per second, including loading and excluding validation.

    Args:
        examples_per_step: On all ranks together.
    """

    def __init__(self, examples_per_step: int) -> None:
        self.examples_per_step = examples_per_step

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.start_step, self.start_time = trainer.global_step, time.perf_counter()

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_train_start(trainer, module)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        step = trainer.global_step
        if step > self.start_step and (step % LOG_EVERY_STEPS == 0 or step == trainer.max_steps):
            rate = (step - self.start_step) * self.examples_per_step / (time.perf_counter() - self.start_time)
            for logger in trainer.loggers:
                logger.log_metrics({"speed/examples_per_second": rate}, step)
            self.on_train_start(trainer, module)


class CompilationCallback(Callback):
    """Compiles only the training step. Prediction on tiles of many sizes would recompile for each."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        vars(module)["training_step"] = torch.compile(module.training_step)
        for name in ("log", "log_dict"):  # tracing these would recompile for each metric's name
            vars(module)[name] = torch.compiler.disable(getattr(module, name))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for name in ("training_step", "log", "log_dict"):
            vars(pl_module).pop(name, None)


class FaultTolerantCheckpoint(Callback):
    """Keeps a recent checkpoint with finite weights, and seeds each step so that resuming is deterministic.

    SIGINT and SIGTERM take effect at the end of the step, where the state is consistent. A second SIGINT is immediate.

    Args:
        path: The checkpoint to write.
        seed: Together with the step and the rank, this seeds torch's global generator.
        metadata: Stored in the checkpoint.
        context: This process's rank.
    """

    def __init__(self, path: Path, seed: int, metadata: CheckpointMetadata, context: DistributedContext) -> None:
        self.path, self.seed, self.metadata, self.context = path, seed, metadata, context
        self.pending_signal = self.accumulated_count = self.saved_step = 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        def handle_signal(signal_number: int, _frame: object) -> None:
            # Validation may be long and follows a save, so it is interrupted at once. With several ranks, one signal
            # arrives twice: from the launcher and through the process group.
            is_second_interrupt = self.pending_signal == signal_number == signal.SIGINT
            if self.context.world_size == 1 and (trainer.validating or is_second_interrupt):
                _raise_for_signal(signal_number)
            self.pending_signal = signal_number

        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handle_signal)  # Lightning restores both handlers when the fit ends
            if self.context.rank or signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
                signal.signal(signal.SIGINT, handle_signal)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        batch_index = trainer.global_step * trainer.accumulate_grad_batches + self.accumulated_count
        torch.manual_seed(self.seed * 1_000_003 + batch_index + self.context.rank * RANK_SEED_STRIDE)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, outputs: Any, *_: Any) -> None:
        step = trainer.global_step
        self.accumulated_count = (self.accumulated_count + 1) % trainer.accumulate_grad_batches
        if self.accumulated_count:  # a checkpoint does not hold gradients
            return
        signal_number, has_diverged = self.context.all_reduce_max(self.pending_signal, not outputs["loss"].isfinite())
        if has_diverged:
            self._raise_divergence("loss is", step)
        validation_steps = (trainer.val_check_interval or 1) / trainer.accumulate_grad_batches
        intervals = SAVE_EVERY_STEPS, validation_steps, trainer.max_steps
        if signal_number or any(step % interval == 0 for interval in intervals):
            if not all(parameter.isfinite().all() for parameter in module.parameters()):
                self._raise_divergence("weights are", step)
            trainer.save_checkpoint(self.path, weights_only=False)
            self.saved_step = step
        if signal_number:
            if trainer.is_global_zero:
                print_message(f"Stopped and saved at step {step}. Repeat the command to continue.")
            _raise_for_signal(signal_number)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.global_step != self.saved_step:  # a callback stopped training
            trainer.save_checkpoint(self.path, weights_only=False)
        if signal_number := self.context.all_reduce_max(self.pending_signal)[0]:
            _raise_for_signal(signal_number)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[METADATA_KEY] = self.metadata.to_dict()

    def _raise_divergence(self, subject: str, step: int) -> NoReturn:
        if self.context.rank:
            raise SystemExit  # rank 0 reports the error
        raise InputError(f"{self.path.parent}: the {subject} NaN or infinite at step {step}; lower learning_rate")


@contextmanager
def propagate_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt after SIGINT. Lightning calls `sys.exit`, even in a notebook, and ignores later ones."""
    previous_handler = signal.getsignal(signal.SIGINT)
    try:
        with warnings.catch_warnings():
            # Advice on workers and on resumable loaders, which the step loader makes irrelevant.
            warnings.filterwarnings("ignore", module="lightning")
            warnings.filterwarnings("ignore", "Grad strides")  # from DDP, for 1 x 1 kernels, whose layouts are equal
            yield
    except SystemExit as system_exit:
        if isinstance(system_exit.__context__, KeyboardInterrupt):
            signal.signal(signal.SIGINT, previous_handler)
            raise KeyboardInterrupt from None
        raise


def _raise_for_signal(signal_number: int) -> NoReturn:
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
