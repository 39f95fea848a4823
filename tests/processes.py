"""Commands in subprocesses. A fork server imports the dependencies once, which saves several seconds per command."""

import gc
import multiprocessing
import os
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch
from speedups import copy_stores_from_template, reduce_evaluation, reuse_simulated_datasets

from syn2real.cli import main
from syn2real.files import hash_file, read_json
from syn2real.tracking.store import create_client

FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(
    [
        "processes",
        "syn2real.studies.study",
        "syn2real.commands.run",
        "torch._dynamo",
        "matplotlib.backends.backend_agg",
        "mlflow.store.tracking.sqlalchemy_store",
        "mlflow.store.model_registry.sqlalchemy_store",
    ]
)
EXPERIMENTS = Path(__file__).parents[1] / "experiments"
DDIM_CONFIG = EXPERIMENTS / "ddim.yaml"
TINY = ["--preset", "smoke", "--detector.backbone", "test_resnet", "--generator.channels", "[8]"]
TIMEOUT_S = 240


class Command:
    """A running command, in its own process group, with the patches of `speedups`.

    Args:
        arguments: The command line after `syn2real`.
        initializer: A picklable function that the subprocess calls before the command.
    """

    def __init__(self, *arguments, initializer=None):
        self.log_path = Path(tempfile.mkstemp(".log", ".", ".")[1])
        process_args = list(map(str, arguments)), dict(os.environ), self.log_path, initializer
        self.process = FORKSERVER_CONTEXT.Process(target=_run_command, args=process_args)
        self.process.start()

    @property
    def output(self):
        return self.log_path.read_text()

    def wait(self, timeout_s=TIMEOUT_S):
        """Return the exit status, or None if the command is still running after `timeout_s`."""
        self.process.join(timeout_s)
        return self.process.exitcode

    def wait_until(self, predicate):
        deadline = time.monotonic() + TIMEOUT_S
        while not predicate():
            assert self.process.is_alive(), self.output
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return self

    def send_signal(self, signal_number):
        """Signal the process group, as a terminal or a scheduler does, and return the exit status."""
        os.killpg(self.process.pid, signal_number)
        return self.wait()


def _run_command(arguments, environment, log_path, initializer):
    gc.freeze()  # a full collection would copy the fork server's memory
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(log_path, os.O_WRONLY | os.O_APPEND), descriptor)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    reduce_evaluation(patch := pytest.MonkeyPatch())
    copy_stores_from_template(patch)
    reuse_simulated_datasets(patch)
    if initializer:
        initializer()
    raise SystemExit(main(arguments))


def run_successfully(*arguments, initializer=None):
    """Run a Command, assert exit status 0, and return its output."""
    command = Command(*arguments, initializer=initializer)
    assert command.wait() == 0, command.output
    return command.output


def collect_results(directory):
    """Return a comparable value for each image, checkpoint, annotation and score file, without run IDs or timings."""
    results = {}
    for parent, _, names in os.walk(directory):
        for path in (Path(parent, name) for name in names if "/." not in f"{parent}/{name}"):
            name = path.relative_to(directory).as_posix()
            if path.suffix == ".ckpt":
                content = torch.load(path, weights_only=True)
                moments = [state for optimizer in content["optimizer_states"] for state in optimizer["state"].values()]
                states = content["state_dict"], content["current_model_state"], *moments
                results[name] = hash(b"".join(value.numpy().tobytes() for state in states for value in state.values()))
            elif path.name == "annotations.json":
                results[name] = read_json(path) | {"info": None}
            elif path.suffix == ".png" or path.name in ("scores.json", "test_details.json", "suspects.csv"):
                results[name] = hash_file(path)
    return results


def list_runs():
    """Return the runs of all experiments, newest first."""
    client = create_client()
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
