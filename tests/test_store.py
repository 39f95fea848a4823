"""Behavior of the MLflow store when it is moved, deleted, outdated or unreachable."""

import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from processes import DDIM_CONFIG, TINY, Command, list_runs
from servers import find_free_port, run_tracking_server

from syn2real.errors import InputError
from syn2real.files import hash_file
from syn2real.tracking.registry import load_checkpoint
from syn2real.tracking.runs import track_run
from syn2real.tracking.store import create_client


@pytest.mark.parametrize("use_environment_uri", [False, True], ids=["as ./mlruns", "by MLFLOW_TRACKING_URI"])
def test_copied_store_serves_its_own_artifacts_and_models(
    smoke_run_working_directory, tmp_path, monkeypatch, use_environment_uri
):
    original_digest = hash_file(smoke_run_working_directory / "mlruns/mlflow.db")
    shutil.copytree(smoke_run_working_directory / "mlruns", "mlruns")
    if use_environment_uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlruns/mlflow.db")
    assert load_checkpoint("models:/detector@best", "detector").step == 4
    with closing(sqlite3.connect("mlruns/mlflow.db")) as database:
        assert f"{smoke_run_working_directory.as_uri()}/mlruns/artifacts" not in "".join(database.iterdump())
    runs = list_runs()
    assert runs
    assert all(create_client().list_artifacts(run.info.run_id) for run in runs)
    with track_run(Path("run_state.json"), "later", "syn2real", {"steps": 1}) as new_run:
        new_run.log_config({})
    assert Path("mlruns/artifacts", new_run.id, "artifacts/config.yaml").exists()
    assert hash_file(smoke_run_working_directory / "mlruns/mlflow.db") == original_digest


def test_moved_store_repairs_default_artifact_location(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/mlruns/mlflow.db")
    with track_run(Path("run_state.json"), "name", "e", {"steps": 1}) as run:
        run.log_config({})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlruns').rename('moved').resolve()}/mlflow.db")
    assert [artifact.path for artifact in create_client().list_artifacts(run.id)] == ["config.yaml"]


def test_store_is_recreated_after_deletion_within_one_process():
    for _ in range(2):
        with track_run(Path("run_state.json"), "name", "e", {"steps": 1}):
            pass
        assert [run.info.status for run in list_runs()] == ["FINISHED"]
        shutil.rmtree("mlruns")


def test_load_checkpoint_rejects_modified_registered_file(smoke_run_working_directory):
    shutil.copytree(smoke_run_working_directory / "mlruns", "mlruns")
    shutil.copyfile(next(Path().rglob("generator.ckpt")), next(Path().rglob("detector.ckpt")))
    with pytest.raises(InputError, match="does not match its registered digest"):
        load_checkpoint("models:/detector/1", None)


def test_store_of_earlier_release_is_upgraded_and_accepts_new_runs(capsys):
    shutil.unpack_archive(Path(__file__).parent / "stored/mlruns.tar.xz", filter="data")
    (run,) = list_runs()
    assert "Upgraded" in capsys.readouterr().out
    assert len(list(Path("mlruns").glob("mlflow.db.*"))) == 1
    assert (run.data.params["generator.steps"], run.data.metrics["train/loss"]) == ("4", 0.5)
    assert load_checkpoint("models:/generator@best", "generator").step == 4
    with track_run(Path("run_state.json"), "later", "syn2real", {"steps": 1}):
        assert len(list_runs()) == 2


def delay_training_until_outage():
    from syn2real.training.callbacks import FaultTolerantCheckpoint

    original_hook = FaultTolerantCheckpoint.on_train_batch_start

    def wait_then_start_batch(self, *args):
        Path("training").touch()
        while not Path("server is down").exists():
            time.sleep(0.05)
        original_hook(self, *args)

    FaultTolerantCheckpoint.on_train_batch_start = wait_then_start_batch


def test_training_continues_during_server_outage_without_losing_metrics(chips, monkeypatch):
    create_client()
    port = find_free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    command = ["train", DDIM_CONFIG, "--data", chips, *TINY, "--generator.steps", 80, "--out", "out"]
    with run_tracking_server(port):
        training = Command(*command, initializer=delay_training_until_outage).wait_until(Path("training").exists)
    Path("server is down").touch()
    training.wait_until(Path("out/generator.ckpt").exists)
    time.sleep(int(os.environ.get("SYN2REAL_OUTAGE_S", 0)))
    with run_tracking_server(port):
        assert training.wait() == 0, training.output
        (run,) = list_runs()
        history = {
            key: create_client().get_metric_history(run.info.run_id, key) for key in ("train/loss", "monitor/noise")
        }
        assert [metric.step for metric in history["train/loss"]] == [19, 39, 59, 79]
        assert [metric.step for metric in history["monitor/noise"]] == [20, 40, 60, 80]
        assert (
            sum(
                artifact.path.endswith(".png") for artifact in create_client().list_artifacts(run.info.run_id, "images")
            )
            == 8  # each also at step 0
        )
        assert (run.info.status, load_checkpoint("models:/generator@best", "generator").step) == ("FINISHED", 80)
    assert not list(Path("out").rglob("*outbox*"))
