"""CPU, memory and GPU metrics, from MLflow's monitors. They go through the disk buffer, which MLflow's own do not."""

import threading
import time
from contextlib import AbstractContextManager, suppress

import torch
from lightning.pytorch.loggers import Logger
from mlflow.system_metrics.metrics.base_metrics_monitor import BaseMetricsMonitor
from mlflow.system_metrics.metrics.cpu_monitor import CPUMonitor
from mlflow.system_metrics.metrics.gpu_monitor import GPUMonitor

from syn2real.console import print_message
from syn2real.tracking.background import run_in_background

FIRST_SAMPLE_S, SAMPLING_INTERVAL_S = 0.2, 10


def log_system_metrics(logger: Logger) -> AbstractContextManager[None]:
    """Sample the machine in a thread, and log `system/*` with the elapsed seconds as the step.

    Args:
        logger: Receives the metrics.
    """
    monitors: list[BaseMetricsMonitor] = [CPUMonitor()]
    if torch.cuda.is_available():
        try:
            monitors.append(GPUMonitor())
        except (ImportError, RuntimeError) as error:
            print_message(f"GPU metrics are not logged: {error}")
    start_time = time.monotonic()

    def sample_monitors() -> dict[str, float]:
        metrics: dict[str, float] = {}
        for monitor in monitors:
            monitor.collect_metrics()
            metrics |= {f"system/{name}": value for name, value in monitor.aggregate_metrics().items()}
            monitor.clear_metrics()
        return metrics

    def log_until_stopped(stop_event: threading.Event) -> None:
        sample_monitors()  # CPU utilisation is measured since the previous call
        timeout_s, is_stopped = FIRST_SAMPLE_S, False
        while not is_stopped:
            is_stopped, timeout_s = stop_event.wait(timeout_s), SAMPLING_INTERVAL_S
            with suppress(OSError):  # training reports a full disk
                logger.log_metrics(sample_monitors(), round(time.monotonic() - start_time))

    return run_in_background(log_until_stopped)
