"""Executors of study steps: in this process, in a local process pool, or on a cluster through submitit."""

import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import cv2
import submitit
import torch
from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

from syn2real.config_loading import read_yaml
from syn2real.errors import InputError, format_error
from syn2real.tracking.store import is_remote_store

SPAWN_CONTEXT = multiprocessing.get_context("spawn")
DEFAULT_CLUSTER_OPTIONS = {"name": "syn2real", "timeout_min": 240}
CLUSTER_POLL_INTERVAL_S = 1
SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM
# How long a job waits after SIGTERM for the signal to requeue. SLURM kills a cancelled job before then.
REQUEUE_TIMEOUT_S = {"slurm": 600, "local": 5}


class SerialExecutor(Executor):
    """Runs each task synchronously, in the calling thread."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        """Call `function(*args, **kwargs)` and return a completed future. Exceptions propagate to the caller."""
        future: Future = Future()
        future.set_result(function(*args, **kwargs))
        return future


class RestartingProcessExecutor(Executor):
    """A process pool that is recreated after one of its workers is killed.

    Args:
        worker_count: Number of processes. They divide the CPU threads equally, and take GPUs in round-robin order.
    """

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self.unrelated_children = set(multiprocessing.active_children())
        self.pool = self._create_pool()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        """Schedule `function(*args, **kwargs)` in a worker, first replacing the pool if it is broken."""
        try:
            return self.pool.submit(function, *args, **kwargs)
        except BrokenProcessPool:
            self.pool = self._create_pool()
            return self.pool.submit(function, *args, **kwargs)

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type:
            for process in set(multiprocessing.active_children()) - self.unrelated_children:
                process.terminate()
        self.pool.shutdown(cancel_futures=True)

    def _create_pool(self) -> ProcessPoolExecutor:
        thread_count = max(1, torch.get_num_threads() // self.worker_count)
        initializer_args = thread_count, SPAWN_CONTEXT.Value("i", 0)
        return ProcessPoolExecutor(self.worker_count, SPAWN_CONTEXT, _initialize_worker, initializer_args)


class ClusterExecutor(ThreadPoolExecutor):
    """Submits each task as a submitit job, and waits for it in a thread.

    Args:
        config_path: YAML file of submitit parameters, plus `executor`: "slurm" (the default) or "local".
        log_directory: Directory for submitit's job files.
        max_job_count: Maximum number of jobs that are polled concurrently.

    Raises:
        InputError: The configuration is invalid, or SLURM or a tracking server is required and missing.
    """

    def __init__(self, config_path: Path, log_directory: Path, max_job_count: int) -> None:
        options = DEFAULT_CLUSTER_OPTIONS | read_yaml(config_path)
        backend = options.pop("executor", "slurm")
        if backend not in ("slurm", "local"):
            raise InputError(f"{config_path}: executor must be slurm or local, not {backend!r}")
        if backend == "slurm" and not is_remote_store():
            raise InputError(
                f"{config_path}: jobs on SLURM need one tracking server; set MLFLOW_TRACKING_URI to http://..."
            )
        if backend == "slurm" and not shutil.which("sbatch"):
            raise InputError(f"{config_path}: sbatch is not on PATH; start the study on a login node")
        if options.get("nodes", 1) != 1 or options.get("tasks_per_node", 1) != 1:
            raise InputError(f"{config_path}: a step is one task on one node; use --jobs to run steps concurrently")
        self.stop_event, self.task = threading.Event(), _RequeueableTask(REQUEUE_TIMEOUT_S[backend])
        self.submitit_executor = submitit.AutoExecutor(log_directory, backend)
        try:
            self.submitit_executor.update_parameters(**options)
        except (NameError, AssertionError, ValueError, TypeError) as error:
            raise InputError(f"{config_path}: {format_error(str(error).partition(' Valid arguments')[0])}") from None
        super().__init__(max_job_count)

    def submit(self, function: Callable[..., Any], /, *args: Any, **_: Any) -> Future:
        """Submit `function(*args)` as a job. The future's result is an error message, or None on success."""
        try:
            job = self.submitit_executor.submit(self.task, function, *args)
        except (FailedJobError, FailedSubmissionError) as error:
            raise InputError(f"The cluster rejected a job: {format_error(error)}") from None
        return super().submit(self._wait_for_job, job)

    def __exit__(self, *_: object) -> None:
        self.stop_event.set()
        self.shutdown()

    def _wait_for_job(self, job: submitit.Job) -> str | None:
        while not job.done():
            if self.stop_event.wait(CLUSTER_POLL_INTERVAL_S):
                job.cancel(check=False)
                return "cancelled"
        try:
            return job.result()
        except UncompletedJobError:
            return f"its job ended as {job.state} with no result (see {job.paths.stderr})"


def exit_on_sigterm() -> None:
    """Make SIGTERM raise `SystemExit`, so that the stack unwinds and the step's MLflow run is marked KILLED."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(SIGTERM_EXIT_STATUS))


class _RequeueableTask(submitit.helpers.Checkpointable):
    """A job that is requeued unchanged after a timeout or preemption. Its step then resumes."""

    def __init__(self, requeue_timeout_s: float) -> None:
        self.requeue_timeout_s = requeue_timeout_s

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        # SLURM sends SIGTERM both to cancel and to preempt; on preemption, submitit's signal to requeue follows.
        # The step unwinds first in either case, so that it saves a checkpoint and marks its MLflow run.
        requeue_signal = submitit.JobEnvironment._usr_sig()
        requeue_handler, requeue_requests = signal.getsignal(requeue_signal), list[int]()

        def interrupt_step(signal_number: int, _frame: object) -> None:
            requeue_requests.append(signal_number)
            if len(requeue_requests) == 1:
                signal.raise_signal(signal.SIGTERM)  # training defers it to the end of its step

        def exit_once(*_: object) -> None:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # another would interrupt the unwinding
            sys.exit(SIGTERM_EXIT_STATUS)

        signal.signal(signal.SIGTERM, exit_once)
        signal.signal(requeue_signal, interrupt_step)
        try:
            return function(*args)
        except SystemExit as system_exit:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # requeueing sends it again
            signal.signal(requeue_signal, requeue_handler)  # submitit's handler requeues the job and exits
            if requeue_requests:
                signal.raise_signal(requeue_signal)
            elif system_exit.code == SIGTERM_EXIT_STATUS:
                time.sleep(self.requeue_timeout_s)
            raise


def _initialize_worker(thread_count: int, worker_counter: Any) -> None:
    def exit_with_parent() -> None:
        """An orphaned worker would hold its step's directory lock and block the next attempt."""
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent also receives it, and terminates the workers
    exit_on_sigterm()
    torch.set_num_threads(thread_count)
    cv2.setNumThreads(thread_count)
    with worker_counter.get_lock():
        if torch.cuda.is_available():
            torch.cuda.set_device(worker_counter.value % torch.cuda.device_count())
        worker_counter.value += 1
    threading.Thread(target=exit_with_parent, daemon=True).start()
