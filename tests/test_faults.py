"""Fault tolerance under SIGKILL, other signals, full disks, divergence and concurrent jobs, in real processes."""

import os
import random
import resource
import signal
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from processes import DDIM_CONFIG, EXPERIMENTS, TINY, Command, collect_results, list_runs, run_successfully
from speedups import STORE_TEMPLATE_VARIABLE

from syn2real.commands import training_job
from syn2real.datamodules.base import BaseDataModule
from syn2real.files import hash_file
from syn2real.models import InpaintingDiffusion
from syn2real.tracking.registry import load_checkpoint
from syn2real.tracking.store import create_client
from syn2real.training import callbacks, fit

pytestmark = pytest.mark.usefixtures("fast_evaluation")

KILLS_PER_COMMAND = int(os.environ.get("SYN2REAL_KILLS", 1))


def save_every_3_steps():
    callbacks.SAVE_EVERY_STEPS, training_job.VALIDATION_COUNT = 3, 1


def create_generate_arguments(smoke_run_working_directory, count):
    directory = smoke_run_working_directory / "first"
    return ["generate", "--model", directory / "generator.ckpt", "--data", directory / "dataset", "--count", count]


def create_arguments(command_name, chips, smoke_run_working_directory):
    if command_name == "study":
        sources = {"inpainted": {"make": "generated", "count": 4}}
        study = {"data": str(chips), "seeds": [0], "sources": sources, "mixes": ["real+inpainted"]}
        Path("study.yaml").write_text(yaml.safe_dump(study | {"settings": {"dataset.test_objects": 4}}))
    return {
        "run": ["run", "simulated", *TINY, "--dataset.simulated_scenes", 5, "--detector.steps", 8],
        "train": ["train", EXPERIMENTS / "dcgan.yaml", "--data", chips, *TINY, "--generator.steps", 30],
        "generate": create_generate_arguments(smoke_run_working_directory, 200),
        "study": ["study", Path("study.yaml").resolve(), *TINY],
    }[command_name]


@pytest.mark.parametrize("command_name", ["run", "train", "generate", "study"])
def test_kills_at_random_times_leave_results_bit_identical(
    command_name, chips, smoke_run_working_directory, tmp_path, monkeypatch
):
    arguments = [*create_arguments(command_name, chips, smoke_run_working_directory), "--out", "out"]
    if command_name == "train":  # one command creates the store's schema, so that this can be interrupted too
        monkeypatch.delenv(STORE_TEMPLATE_VARIABLE)
    run_successfully("--help")  # starts the fork server, so that its imports are not timed
    start_time = time.monotonic()
    run_successfully(*arguments, initializer=save_every_3_steps)
    duration_s, expected = time.monotonic() - start_time, collect_results("out")
    assert len(expected) >= 3

    rng, kill_count = random.Random(0), 0
    while kill_count < KILLS_PER_COMMAND:
        (working_directory := tmp_path / f"after {kill_count} kills, {rng.random()}").mkdir()
        monkeypatch.chdir(working_directory)
        for max_delay_s in (duration_s, duration_s / 2):
            attempt = Command(*arguments, initializer=save_every_3_steps)
            if attempt.wait(rng.uniform(0.1, max_delay_s)) is None:
                kill_count += attempt.send_signal(signal.SIGKILL) == -signal.SIGKILL
            assert attempt.wait() in (0, -signal.SIGKILL), attempt.output
        run_successfully(*arguments, initializer=save_every_3_steps)
        assert collect_results("out") == expected
        assert "RUNNING" not in {run.info.status for run in list_runs()}


def kill_before_logging_params():
    type(create_client()).log_batch = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)


def test_run_killed_during_creation_is_marked_killed_by_next_attempt(chips):
    arguments = ["train", DDIM_CONFIG, "--data", chips, *TINY]
    assert Command(*arguments, initializer=kill_before_logging_params).wait() == -signal.SIGKILL
    assert [run.info.status for run in list_runs()] == ["RUNNING"]
    run_successfully(*arguments, initializer=save_every_3_steps)
    assert [run.info.status for run in list_runs()] == ["FINISHED", "KILLED"]


def wait_for_signal_in_step_3():
    original_hook = callbacks.FaultTolerantCheckpoint.on_train_batch_start

    def start_batch_then_wait(self, trainer, *args):
        original_hook(self, trainer, *args)
        if trainer.global_step == 2:
            Path("in step 3").touch()
            while not self.pending_signal:
                time.sleep(0.01)

    callbacks.FaultTolerantCheckpoint.on_train_batch_start = start_batch_then_wait


def wait_for_signal_with_loader_workers():
    """Use DataLoader workers, as on a GPU. They are in the process group, so they receive the signal too."""
    wait_for_signal_in_step_3()
    BaseDataModule._get_worker_count = lambda _: 2


@pytest.mark.parametrize(("signal_number", "exit_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_signal_saves_and_registers_current_step(chips, signal_number, exit_status):
    arguments = ["train", DDIM_CONFIG, "--data", chips, *TINY, "--generator.steps", 1000]
    training = Command(*arguments, initializer=wait_for_signal_with_loader_workers).wait_until(Path("in step 3").exists)
    worker_count = len(psutil.Process(training.process.pid).children())
    assert training.send_signal(signal_number) == exit_status
    assert worker_count >= 2
    assert "Traceback" not in training.output
    assert [run.info.status for run in list_runs()] == ["KILLED"]
    assert load_checkpoint("models:/generator@last", "generator").step == 3
    assert set(create_client().get_registered_model("generator").aliases) == {"last"}


def limit_file_size(byte_count):
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, byte_count))


def limit_file_size_after_first_checkpoint():
    save_every_3_steps()
    original_save = fit.save_atomically

    def save_then_limit_size(content, path):
        original_save(content, path)
        limit_file_size(path.stat().st_size // 2)

    fit.save_atomically = save_then_limit_size


def test_full_disk_preserves_previous_checkpoint(chips):
    arguments = ["train", EXPERIMENTS / "mask_rcnn.yaml", "--data", chips, *TINY, "--out", "out", "--detector.steps", 6]
    training = Command(*arguments, initializer=limit_file_size_after_first_checkpoint)
    assert training.wait() == 2
    assert training.output.splitlines()[-1] == "syn2real: out/detector/last.ckpt: File too large"
    assert load_checkpoint("out/detector/last.ckpt", "detector").step == 3
    assert not list(Path("out").rglob("*.part"))
    assert "Continuing the detector from step 3" in run_successfully(*arguments, initializer=save_every_3_steps)


@pytest.mark.parametrize(("byte_count", "failing_file"), [(2_000, "synthetic_000000.png"), (30_000, "preview.png")])
def test_full_disk_leaves_generated_dataset_without_annotations(smoke_run_working_directory, byte_count, failing_file):
    arguments = [*create_generate_arguments(smoke_run_working_directory, 8), "--out", "out"]
    generation = Command(*arguments, initializer=partial(limit_file_size, byte_count))
    assert generation.wait() == 2
    assert generation.output.splitlines()[-1].endswith(f"{failing_file}: File too large")
    assert not Path("out/annotations.json").exists()
    run_successfully(*arguments)
    assert len(collect_results("out")["annotations.json"]["images"]) == 8


@pytest.mark.parametrize(("nan_source", "cause"), [("loss", "the loss is NaN"), ("gradient", "the weights are NaN")])
def test_nan_stops_training_and_is_not_saved(chips, monkeypatch, run_expecting_error, nan_source, cause):
    original_step = InpaintingDiffusion.training_step

    def inject_nan_in_step_4(self, batch):
        loss = original_step(self, batch)
        if self.global_step == 3 and nan_source == "gradient":
            loss.register_hook(lambda gradient: gradient * torch.nan)
        return loss * (torch.nan if self.global_step == 3 and nan_source == "loss" else 1)

    monkeypatch.setattr(InpaintingDiffusion, "training_step", inject_nan_in_step_4)
    monkeypatch.setattr(callbacks, "SAVE_EVERY_STEPS", 2)
    error_line = run_expecting_error("train", DDIM_CONFIG, "--data", chips, *TINY, "--out", "out")
    assert f"{cause} or infinite at step 4" in error_line
    assert load_checkpoint("out/generator/last.ckpt", "generator").step == 2
    assert [run.info.status for run in list_runs()] == ["FAILED"]


def test_four_concurrent_jobs_share_new_store(chips, monkeypatch):
    monkeypatch.delenv(STORE_TEMPLATE_VARIABLE)
    arguments = ["train", DDIM_CONFIG, "--data", chips, *TINY]
    jobs = [Command(*arguments, "--seed", seed, initializer=save_every_3_steps) for seed in range(4)]
    assert [job.wait() for job in jobs] == [0] * 4, [job.output for job in jobs]
    assert [run.info.status for run in list_runs()] == ["FINISHED"] * 4
    checkpoints = [load_checkpoint(f"models:/generator/{version}", "generator") for version in (1, 2, 3, 4)]
    assert sorted(checkpoint.settings.seed for checkpoint in checkpoints) == [0, 1, 2, 3]


def test_second_job_in_same_output_directory_is_rejected_without_side_effects(chips):
    arguments = ["train", DDIM_CONFIG, "--data", chips, *TINY, "--out", "out"]
    first = Command(*arguments, initializer=wait_for_signal_in_step_3).wait_until(Path("in step 3").exists)
    original_digest = hash_file(Path("out/generator/last.ckpt"))
    second = Command(*arguments, "--seed", 1)
    assert (second.wait(), second.output) == (2, "syn2real: out/generator: another syn2real job is writing here\n")
    assert hash_file(Path("out/generator/last.ckpt")) == original_digest
    assert [run.info.status for run in list_runs()] == ["RUNNING"]
    first.send_signal(signal.SIGKILL)
