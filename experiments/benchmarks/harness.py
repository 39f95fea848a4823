"""Shared by the benchmark rows: the dataset, default models trained on it, and timing functions."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import syn2real
from syn2real.datasets.storage import open_dataset
from syn2real.structures.scenes import SceneCollection
from syn2real.tracking.store import create_client
from syn2real.training.checkpoints import Checkpoint
from syn2real.training.precision import has_bfloat16

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EXPERIMENTS = Path(__file__).resolve().parents[1]
TRAIN_YEARS, TEST_YEARS = (2015, 2017, 2021), (2010, 2018)
BASELINE_TIME_FACTOR = 10


class Result(NamedTuple):
    """One measurement. `flop_count` is the number of operations done in `seconds`, or 0 if they were not counted."""

    seconds: float
    details: str = ""
    flop_count: float = 0


@dataclass
class BenchmarkContext:
    """The options of a benchmark process. Datasets and models are cached in its working directory.

    Attributes:
        data: A directory of the Santos years, `santos` or `simulated`.
        minutes: syn2real's training time in the slow rows.
    """

    data: str
    minutes: float

    @property
    def baseline_budget_s(self) -> float:
        """The baseline's training time in the slow rows."""
        return BASELINE_TIME_FACTOR * 60 * self.minutes

    def prepare_dataset(self, output_directory: Path) -> Path:
        if self.data == "simulated":
            return syn2real.prepare(self.data, output_directory, overrides={"dataset.test": 0.25})
        train, test = ([f"{self.data}/{year}" for year in years] for years in (TRAIN_YEARS, TEST_YEARS))
        return syn2real.prepare(train, output_directory, test=test)

    def load_dataset(self) -> SceneCollection:
        """Return the dataset, which is prepared on the first call."""
        dataset = open_dataset(Path("dataset")) or open_dataset(self.prepare_dataset(Path("dataset")))
        assert dataset
        return dataset

    def train_model(self, experiment: str, output_directory: str | None = None, **overrides: Any) -> Checkpoint:
        """Run `syn2real train`. Sample metrics are not part of a training step, so they use no feature network."""
        path = syn2real.train(
            EXPERIMENTS / f"{experiment}.yaml",
            [self.load_dataset().directory],
            out=output_directory or experiment,
            overrides={"quality.features": "pixels"} | overrides,
        )
        return Checkpoint.read(path, None)

    def train_within_budget(self, experiment: str, kind: str, **overrides: Any) -> tuple[Checkpoint, float]:
        """Train for about `minutes`, of which a sixth is reserved for validation. Return the model and its seconds."""
        calibration_overrides = {f"{kind}.steps": 100, "dataset.test_objects": 1}
        calibration = self.train_model(experiment, f"{kind}-calibration", **overrides, **calibration_overrides)
        steps, timestamps_s = _read_loss_timestamps(calibration)
        overrides[f"{kind}.steps"] = int(50 * self.minutes / min(np.diff(timestamps_s) / np.diff(steps)))
        checkpoint = self.train_model(experiment, f"{kind}-timed", **overrides)
        return checkpoint, compute_seconds_per_step(checkpoint) * checkpoint.step


def compute_seconds_per_step(checkpoint: Checkpoint) -> float:
    """Return the mean between the first and last logged losses, including data, logging, EMA, saving and validation."""
    steps, timestamps_s = _read_loss_timestamps(checkpoint)
    return (timestamps_s[-1] - timestamps_s[0]) / (steps[-1] - steps[0])


def _read_loss_timestamps(checkpoint: Checkpoint) -> np.ndarray:
    history = create_client().get_metric_history(checkpoint.metadata.run_id, "train/loss")
    return np.array(sorted((metric.step, metric.timestamp / 1000) for metric in history)).T


def measure_median_seconds(function: Callable[[], Any], repeat_count: int = 3, warmup_count: int = 1) -> float:
    durations_s = []
    for _ in range(warmup_count + repeat_count):
        start_time = time.perf_counter()
        function()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        durations_s.append(time.perf_counter() - start_time)
    return statistics.median(durations_s[warmup_count:])


def count_flops(function: Callable[[], Any]) -> float:
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def measure_eager_step(model: torch.nn.Module, compute_loss: Callable[[], torch.Tensor]) -> Result:
    """Time an AdamW step in eager mode and float32, on a batch that is already on the device."""
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4)

    def run_step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return Result(measure_median_seconds(run_step, 40, 5), flop_count=count_flops(run_step))


def to_contiguous_format(model: Any) -> Any:
    """Undo `channels_last`, which a baseline would not use."""
    return model.to(memory_format=torch.contiguous_format)


def get_peak_memory_gb() -> float:
    """Return the GPU's peak memory if it was used, and otherwise this process's."""
    if torch.cuda.is_initialized() and torch.cuda.max_memory_reserved():
        return torch.cuda.max_memory_reserved() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure_hardware(context: BenchmarkContext) -> Result:
    """Time a matrix multiplication. This also prepares the dataset, so that no row's memory includes that."""
    context.load_dataset()
    size, dtype = 8192 if DEVICE.type == "cuda" else 2048, torch.bfloat16 if has_bfloat16(DEVICE) else torch.float32
    matrix = torch.randn(size, size, device=DEVICE, dtype=dtype)
    seconds, flop_count = measure_median_seconds(lambda: matrix @ matrix, 20, 3), 2 * size**3
    device_name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    details = f"{device_name}, torch {torch.__version__}, {flop_count / seconds / 1e9:,.0f} GFLOP/s in {dtype}"
    return Result(seconds, details, flop_count)
