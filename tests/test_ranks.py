"""Distributed training, with two processes on the CPU."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from processes import DDIM_CONFIG, TINY, Command, list_runs, run_successfully
from servers import find_free_port
from speedups import VALIDATION_EXAMPLES

from syn2real.datamodules import SonarDataModule
from syn2real.tracking.registry import load_checkpoint


@pytest.fixture(autouse=True)
def set_rank_environment(monkeypatch):
    """Ranks use one CPU thread each, and can import the test helpers to unpickle rank 0's task."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_torchrun_trains_three_models_on_two_nodes(chips):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", "--master-addr", "127.0.0.1"]
    launcher += ["--master-port", str(find_free_port())]
    script = [str(Path(__file__).with_name("torchrun_script.py")), str(chips)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    nodes = [subprocess.Popen([*launcher, "--node-rank", rank, *script], env=environment) for rank in "01"]
    assert [node.wait(300) for node in nodes] == [0, 0]

    runs_by_name = {run.info.run_name.partition(":")[0]: run for run in list_runs()}
    assert sorted((run.info.run_name, run.info.status) for run in list_runs()) == [
        (f"{name}: simulated, seed 0", "FINISHED") for name in ("dcgan", "detector", "generator")
    ]
    for run_name, class_name in (("generator", "InpaintingDiffusion"), ("dcgan", "DCGAN"), ("detector", "MaskRCNN")):
        first, second = (torch.load(f"{class_name}-{rank}.pt") for rank in (0, 1))
        assert torch.equal(first["weights"], second["weights"])
        assert first["seeds"] != second["seeds"]
        assert (first["batch_sizes"], second["batch_sizes"]) == ([2] * 4, [2] * 4)
        assert first["losses"] != second["losses"]
        mean_loss = (first["losses"][-1] + second["losses"][-1]) / 2
        assert runs_by_name[run_name].data.metrics["train/loss"] == pytest.approx(mean_loss, rel=0.01)
        assert first["validation_example_count"] == VALIDATION_EXAMPLES
    metadata = load_checkpoint("models:/detector@best", "detector").metadata
    assert metadata.scores["validation"]["scenes"] == metadata.split_counts["validation"]["scenes"]


def test_signal_stops_local_ranks_at_same_step_and_one_device_resumes(chips):
    arguments = ["train", DDIM_CONFIG, "--data", chips, *TINY, "--out", "out", "--generator.steps", 120]
    training = Command(*arguments, "--devices", 2).wait_until(Path("out/generator/last.ckpt").exists)
    assert training.send_signal(signal.SIGTERM) == 143
    assert "Traceback" not in training.output
    step = load_checkpoint("models:/generator@last", "generator").step
    assert f"Continuing the generator from step {step}" in run_successfully(*arguments)
    assert [run.info.status for run in list_runs()] == ["FINISHED"]


def test_killed_rank_ends_job_with_one_line_error(chips):
    arguments = ["train", DDIM_CONFIG, "--data", chips, *TINY, "--out", "out", "--generator.steps", 10_000]
    training = Command(*arguments, "--devices", 2).wait_until(lambda: list(Path("out").glob("generator/*outbox/*")))
    (rank_process,) = psutil.Process(training.process.pid).children()
    rank_process.kill()
    assert training.wait() == 2
    assert training.output.splitlines()[-1] == "syn2real: Rank 1 stopped with status -9"


def test_step_dataloader_divides_each_batch_between_ranks():
    datamodule = SonarDataModule("unused", batch_size=4, num_workers=0)
    datamodule.train_dataset, datamodule.collate = range(100), list

    def list_batches(rank, world_size):
        return list(datamodule.create_step_dataloader(range(2, 4), rank, world_size))

    merged = [sorted(first + second) for first, second in zip(list_batches(0, 2), list_batches(1, 2), strict=True)]
    assert merged == list_batches(0, 1)
    assert merged[0] == [8, 9, 10, 11]
