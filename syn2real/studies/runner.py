"""Scheduling of study steps. Completed steps are skipped, and a failure blocks only the steps that depend on it."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from filelock import FileLock

from syn2real.console import print_message
from syn2real.errors import InputError, format_error
from syn2real.files import check_format_version, read_json, write_json
from syn2real.studies import steps as handlers
from syn2real.studies.executors import SerialExecutor
from syn2real.studies.plan import Step, StepKind
from syn2real.studies.steps import StepResult, Workspace

STEP_FORMAT_VERSION = 1
STEP_RESULT_FILE, STEP_LOG_FILE, STEP_TRACEBACK_FILE = "done.json", "log.txt", "error.txt"
WORKER_KILLED_MESSAGE = "a worker process of the study was killed, possibly because it ran out of memory"
STEP_HANDLERS: dict[StepKind, Callable[[Workspace, Step], StepResult]] = {
    "data": handlers.prepare_data,
    "seabed": handlers.extract_backgrounds,
    "samples": handlers.generate_samples,
    "pasted": handlers.paste_objects,
    "labels": handlers.label_samples,
    "augmented": handlers.augment_chips,
    "noisy": handlers.add_noise,
    "generator": handlers.fit_generator,
    "quality": handlers.evaluate_samples,
    "detector": handlers.fit_detector,
    "adapted": handlers.adapt_detector,
    "pooled": handlers.evaluate_pooled_folds,
}


def read_step_result(steps_directory: Path, step: Step) -> StepResult | None:
    """Return the stored result of a step, or None if it has not completed.

    Args:
        steps_directory: Parent of the step directories.
        step: The step whose done.json is read.
    """
    path = steps_directory / step.name / STEP_RESULT_FILE
    if not path.exists():
        return None
    document = read_json(path)
    check_format_version(path, document["format"], STEP_FORMAT_VERSION)
    return document["result"]


def run_steps(
    steps: list[Step], workspace: Workspace, executor: Executor, max_job_count: int
) -> Iterator[tuple[Step, str | None]]:
    """Run every incomplete step once its dependencies have completed.

    Args:
        steps: All steps of the plan, in topological order.
        workspace: Passed to each step's handler.
        executor: Runs the steps, and is shut down at the end. Unless it is serial, output goes to each step's log.txt.
        max_job_count: Maximum number of concurrent steps.

    Yields:
        Each step as it ends, with None on success, or an error message if it or a dependency failed.
    """
    pending = [step for step in steps if read_step_result(workspace.steps_directory, step) is None]
    completed, failed = set(steps) - set(pending), set[Step]()
    running: dict[Future[str | None], Step] = {}
    run_step = _run_step_with_lock if isinstance(executor, SerialExecutor) else _run_step_with_log_file
    with executor:
        while pending or running:
            for step in list(pending):
                if failed_dependency := next((other for other in step.dependencies if other in failed), None):
                    pending.remove(step)
                    failed.add(step)
                    yield step, f"needs {failed_dependency.title}"
                elif len(running) < max_job_count and completed.issuperset(step.dependencies):
                    pending.remove(step)
                    print_message(f"[{len(steps) - len(pending)}/{len(steps)}] {step.title}")
                    running[executor.submit(run_step, workspace, step)] = step
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                step = running.pop(future)
                was_killed = isinstance(future.exception(), BrokenProcessPool)
                error_message = WORKER_KILLED_MESSAGE if was_killed else future.result()
                (failed if error_message else completed).add(step)
                yield step, error_message


def _run_step_with_log_file(workspace: Workspace, step: Step) -> str | None:
    directory = workspace.get_directory(step)
    directory.mkdir(parents=True, exist_ok=True)
    with (
        (directory / STEP_LOG_FILE).open("a", encoding="utf-8") as log_file,
        contextlib.redirect_stdout(log_file),
        contextlib.redirect_stderr(log_file),
    ):
        return _run_step_with_lock(workspace, step)


def _run_step_with_lock(workspace: Workspace, step: Step) -> str | None:
    # A cluster job outlives a killed study. The next attempt waits for its lock, and may find the step completed.
    with FileLock(workspace.get_directory(step) / ".step.lock"):
        return _run_step(workspace, step) if read_step_result(workspace.steps_directory, step) is None else None


def _run_step(workspace: Workspace, step: Step) -> str | None:
    """Call the step's handler and store its result. Return an error message, or None on success."""
    directory, start_time = workspace.get_directory(step), time.perf_counter()
    traceback_path = directory / STEP_TRACEBACK_FILE
    try:
        result = STEP_HANDLERS[step.kind](workspace, step)
    except InputError as error:
        return str(error)
    except OSError as error:  # no traceback file is written, because the disk may be full
        return f"{error.filename or directory}: {error.strerror or format_error(error)}"
    except Exception as error:  # independent steps can still run
        traceback_path.write_text(traceback.format_exc(), encoding="utf-8")
        return f"{type(error).__name__}: {format_error(error)} (see {traceback_path})"
    traceback_path.unlink(missing_ok=True)
    document = {
        "format": STEP_FORMAT_VERSION,
        "title": step.title,
        "settings": step.settings,
        "seconds": time.perf_counter() - start_time,
        "needs": [dependency.name for dependency in step.dependencies],
        "result": result,
    }
    write_json(directory / STEP_RESULT_FILE, document)
    return None
