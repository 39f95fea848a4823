import getpass
import json
import time
from pathlib import Path

import pytest
import yaml
from helpers import create_instance, create_scenes
from processes import DDIM_CONFIG
from servers import fetch_url, run_ui_server

import syn2real
from syn2real.commands.detector_evaluation import log_detection_metrics
from syn2real.config_loading import load_settings
from syn2real.datasets.storage import open_dataset
from syn2real.errors import InputError
from syn2real.metrics.detection import evaluate_detections
from syn2real.tracking.registry import load_checkpoint
from syn2real.tracking.runs import track_run
from syn2real.tracking.store import create_client


@pytest.mark.parametrize(("kind", "image_key"), [("generator", "samples"), ("detector", "overlays")])
def test_run_records_settings_versions_metrics_and_artifacts(smoke_run_directory, tmp_path, kind, image_key):
    client = create_client()
    run = client.get_run(client.get_model_version(kind, 1).run_id)
    assert run.info.status == "FINISHED"
    settings = load_settings("smoke", overrides={"detector.sources": ["rendered", "pasted"]})  # the default of `run`
    for name, value in settings.to_flat_dict("seed", "dataset", kind).items():
        assert run.data.params[name] == str(value)
    assert run.data.params["fingerprint"] == open_dataset(smoke_run_directory / "dataset").compute_fingerprint()
    assert {"code_digest", "version.torch", "mlflow.parentRunId"} <= run.data.tags.keys()
    assert {"train/loss", "validation/loss"} <= run.data.metrics.keys()
    artifacts = Path(client.download_artifacts(run.info.run_id, "", tmp_path))
    assert yaml.safe_load((artifacts / "config.yaml").read_text())[kind]["steps"] == 4
    steps = sorted(int(path.name.split("+")[2]) for path in artifacts.glob(f"images/{image_key}*step*.png"))
    assert steps == [0, 0, 0, 0, 1, 2, 3, 4]
    assert run.info.run_name.startswith(f"{kind}: simulated") and run.info.user_id == getpass.getuser()
    inputs = {item.dataset.name: item for item in run.inputs.dataset_inputs}
    assert sorted(inputs) == (
        ["simulated"] if kind == "generator" else ["first/synthetic", "pasted", "rendered", "simulated"]
    )
    real = inputs["simulated"].dataset
    assert (real.digest, json.loads(real.source)["uri"]) == (
        run.data.params["fingerprint"],
        str(smoke_run_directory / "dataset"),
    )
    assert json.loads(real.profile)["train"]["objects"] == int(run.data.params["splits.train.objects"])
    if kind == "detector":
        assert {f"validation/{name}" for name in ("box_ap", "mask_ap50", "pd_1")} <= run.data.metrics.keys()
        assert (artifacts / "pd_curve.png").exists()


@pytest.mark.usefixtures("fast_evaluation")
def test_resume_continues_registered_model_and_rejects_changed_settings():
    first = syn2real.train(DDIM_CONFIG, preset="smoke")
    options = {"preset": "smoke", "resume": "models:/generator@last"}
    with pytest.raises(InputError, match=r"raise --generator\.steps"):
        syn2real.train(DDIM_CONFIG, **options, overrides={"generator.steps": 4})
    with pytest.raises(InputError, match=r"learning_rate 0\.002, not 0\.1"):
        syn2real.train(DDIM_CONFIG, **options, overrides={"generator.steps": 6, "generator.learning_rate": 0.1})
    syn2real.train(DDIM_CONFIG, **options, overrides={"generator.steps": 6})
    old, new = (load_checkpoint(f"models:/generator/{version}", "generator") for version in (1, 2))
    assert (old.step, new.step) == (4, 6)
    assert new.content["optimizer_states"][0]["state"][0]["step"] == 6
    assert new.metadata.resumed_from == old.metadata.run_id == load_checkpoint(first, "generator").metadata.run_id


def test_curves_and_class_scores_are_logged_with_their_values():
    targets = create_scenes([create_instance(0, label="mine/1"), create_instance(100, label="mine:1")])
    contacts = [create_instance(200, score=0.9, label="mine/1"), create_instance(0, score=0.8, label="mine/1")]
    with track_run(Path("run_state.json"), "name", "e", {}) as run:
        log_detection_metrics(run, "test", evaluate_detections(targets, create_scenes(contacts), 0.5))

    def read_curve(name):
        return {point.step: point.value for point in run.client.get_metric_history(run.id, f"test/curve/{name}")}

    assert read_curve("pd_by_false_alarms_per_100_scenes") == {step: (step >= 100) / 2 for step in range(0, 401, 10)}
    assert read_curve("precision_by_recall_percent") == {step: (step <= 50) / 2 for step in range(0, 101, 2)}
    assert read_curve("precision_by_iou_percent") == dict.fromkeys(range(50, 100, 5), 0.5)
    metrics = run.client.get_run(run.id).data.metrics
    assert [metrics[f"test/by_class/box_ap50/{name}"] for name in ("mine_1", "mine_1_1")] == [0.5, 0]
    description = run.client.get_run(run.id).data.tags["mlflow.note.content"]
    assert description == "**test**: Pd 0.50 at 1 false alarm per scene, box AP50 0.25"
    assert (metrics["headline/test_box_ap50"], metrics["headline/test_pd_1"]) == (0.25, 0.5)


def test_failed_run_is_marked_and_resumed():
    with pytest.raises(ZeroDivisionError), track_run(Path("run_state.json"), "name", "e", {"steps": 1}) as first:
        raise ZeroDivisionError
    assert create_client().get_run(first.id).info.status == "FAILED"
    with track_run(Path("run_state.json"), "name", "e", {"steps": 1}) as second:
        assert second.id == first.id
    with track_run(Path("run_state.json"), "name", "e", {"steps": 2}) as changed:
        assert create_client().get_run(changed.id).data.params == {"steps": "2"}


def test_deleted_experiment_does_not_block_new_run():
    with track_run(Path("run_state.json"), "name", "e", {"steps": 1}) as first:
        pass
    create_client().delete_experiment(create_client().get_run(first.id).info.experiment_id)
    with track_run(Path("run_state.json"), "name", "e", {"steps": 1}) as second:
        assert create_client().get_run(second.id).info.lifecycle_stage == "active"
    assert create_client().get_run(first.id).info.lifecycle_stage == "deleted"


def test_tracking_uri_variable_selects_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/other.db")
    with track_run(Path("run_state.json"), "name", "e", {"steps": 1}):
        assert Path("other.db").exists()
    assert not Path("mlruns/mlflow.db").exists()


def test_ui_serves_registry_and_exits_with_its_command(smoke_run_directory):
    with run_ui_server() as url:
        assert b"checkpoints/" in fetch_url(f"{url}/api/2.0/mlflow/registered-models/alias?name=detector&alias=best")
    with pytest.raises(OSError):
        for _ in range(60):
            fetch_url(url)
            time.sleep(0.5)
