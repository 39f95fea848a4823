"""A Lightning logger that buffers on disk, so that a store outage neither stops training nor loses data."""

import threading
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from mlflow import MlflowClient
from mlflow.entities import Metric
from mlflow.exceptions import MlflowException

from syn2real.datasets.images import read_rgb, write_png
from syn2real.files import read_json, write_json
from syn2real.tracking.background import run_in_background

FLUSH_INTERVAL_S = 2


class DiskBufferedLogger(Logger):
    """Writes metrics and images to files, and deletes each file once MLflow has stored it.

    Args:
        directory: Buffer directory. Each entry is named by its timestamp in nanoseconds.
    """

    name, version = "syn2real", 0

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing: `track_run` logs the parameters when it creates the run."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Buffer scalar metrics.

        Args:
            metrics: Values by MLflow metric name.
            step: Training step. None is logged as 0.
        """
        values = {name: float(value) for name, value in metrics.items() if name != "epoch"}  # always 0
        write_json(self.directory / f"{time.time_ns()}.json", {"step": step or 0, "metrics": values})

    def log_curve(self, name: str, values_by_step: Mapping[int, float]) -> None:
        """Buffer a curve, as one metric whose step is the x coordinate.

        Args:
            name: MLflow metric name.
            values_by_step: The points.
        """
        write_json(self.directory / f"{time.time_ns()}.json", {"curve": name, "points": [*values_by_step.items()]})

    def log_image(self, key: str, image: np.ndarray, step: int) -> None:
        """Buffer an image.

        Args:
            key: Name of the image series in MLflow.
            image: uint8 array of shape (H, W) or (H, W, 3).
            step: Training step.
        """
        path = self.directory / f"{time.time_ns()}.json"
        write_png(path.with_suffix(".png"), image)
        write_json(path, {"step": step, "image": key})

    def flush(self, client: MlflowClient, run_id: str) -> None:
        """Upload the buffered entries, oldest first. A retried metric has the same timestamp, so it is stored once.

        Args:
            client: Client of the destination store.
            run_id: Destination run.
        """
        for path in sorted(self.directory.glob("*.json")):
            entry, image_path, time_ms = read_json(path), path.with_suffix(".png"), int(path.stem) // 10**6
            if "image" in entry:
                client.log_image(run_id, read_rgb(image_path), key=entry["image"], step=entry["step"], synchronous=True)
            elif "curve" in entry:
                points = [Metric(entry["curve"], value, time_ms, step) for step, value in entry["points"]]
                client.log_batch(run_id, points, synchronous=True)
            else:
                metrics = [Metric(name, value, time_ms, entry["step"]) for name, value in entry["metrics"].items()]
                client.log_batch(run_id, metrics, synchronous=True)
            path.unlink()
            image_path.unlink(missing_ok=True)

    def flush_in_background(self, client: MlflowClient, run_id: str) -> AbstractContextManager[None]:
        """Flush periodically in a thread, retrying after errors. Call `flush` afterwards for the remaining entries.

        Args:
            client: Client of the destination store.
            run_id: Destination run.
        """

        def flush_until_stopped(stop_event: threading.Event) -> None:
            while not stop_event.wait(FLUSH_INTERVAL_S):
                with suppress(MlflowException, OSError):
                    self.flush(client, run_id)

        return run_in_background(flush_until_stopped)
