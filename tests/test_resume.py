"""The `--resume` and `--init` options of `train`."""

from pathlib import Path

import pytest
import torch
from helpers import SideEffectPickle
from processes import EXPERIMENTS, TINY, collect_results, list_runs

from syn2real.cli import main
from syn2real.tracking.registry import load_checkpoint

pytestmark = pytest.mark.usefixtures("fast_evaluation")


def create_train_arguments(experiment, *options):
    step_options = ["--generator.steps", "4", "--detector.steps", "4"]
    return ["train", *map(str, [EXPERIMENTS / f"{experiment}.yaml", *TINY, *step_options, *options])]


@pytest.mark.parametrize(
    ("experiment", "kind", "model_name"),
    [("dcgan", "generator", "dcgan"), ("ddim", "generator", "generator"), ("mask_rcnn", "detector", "detector")],
)
def test_resume_from_registry_matches_uninterrupted_run(chips, request, experiment, kind, model_name):
    arguments = create_train_arguments(experiment, "--data", chips)
    assert main([*arguments, "--out", "uninterrupted"]) == 0
    request.getfixturevalue("interrupt_at_step_2")
    assert main([*arguments, "--out", "interrupted"]) == 130
    assert [load_checkpoint(f"models:/{model_name}@{alias}", kind).step for alias in ("best", "last")] == [4, 2]
    assert main([*arguments, "--out", "resumed", "--resume", f"models:/{model_name}@last"]) == 0
    assert collect_results("resumed") == collect_results("uninterrupted")
    resumed_run, interrupted_run, _ = list_runs()
    assert resumed_run.data.params["resumed_from"] == f"{interrupted_run.info.run_id} at step 2"
    assert f"/runs/{interrupted_run.info.run_id})" in resumed_run.data.tags["mlflow.note.content"]


@pytest.mark.parametrize(
    ("experiment", "kind", "shared_parameter", "class_parameter"),
    [
        ("ddim", "generator", "unet.conv_in.weight", "unet.class_embedding.weight"),
        ("mask_rcnn", "detector", "network.heatmap.2.weight", "network.box_predictor.weight"),
    ],
    ids=["generator", "detector"],
)
def test_init_transfers_only_weights_to_other_data_and_classes(
    chips, write_yolo_dataset, capsys, experiment, kind, shared_parameter, class_parameter
):
    assert main(create_train_arguments(experiment, "--data", chips, "--out", "initial")) == 0
    directory = write_yolo_dataset()
    (directory / "classes.txt").write_text("rock\nmine")
    arguments = create_train_arguments(experiment, "--data", directory, "--seed", 1, f"--{kind}.learning_rate", 1e-6)
    assert main([*arguments, "--init", f"models:/{kind}@best", "--out", "tuned", f"--{kind}.steps", "1"]) == 0
    assert "the class-specific layers are reinitialised" in capsys.readouterr().out
    initial, tuned = (load_checkpoint(f"{name}/{kind}.ckpt", kind) for name in ("initial", "tuned"))

    def compute_max_change(name):
        return (initial.content["state_dict"][name] - tuned.content["state_dict"][name]).abs().max()

    assert compute_max_change(shared_parameter) < 1e-5
    assert compute_max_change(class_parameter) > 1e-2
    assert tuned.content["optimizer_states"][0]["state"][0]["step"] == 1
    assert tuned.metadata.started_from == initial.id
    assert tuned.training_scenes.keys() > initial.training_scenes.keys()

    assert main([*arguments, "--resume", f"tuned/{kind}.ckpt", "--out", "resumed"]) == 0
    assert load_checkpoint(f"resumed/{kind}.ckpt", kind).training_scenes == tuned.training_scenes


def test_init_rejects_other_architecture_data_leakage_and_resume(smoke_run_working_directory, run_expecting_error):
    checkpoint_path = smoke_run_working_directory / "first/generator.ckpt"
    arguments = ["train", EXPERIMENTS / "ddim.yaml", "--preset", "smoke", "--init", checkpoint_path]
    assert "has generator.channels [8, 16], not [8]" in run_expecting_error(*arguments, "--generator.channels", "[8]")
    assert "was trained on this seabed" in run_expecting_error(*arguments, "--dataset.validation", 0.5)
    assert "cannot be combined with --resume" in run_expecting_error(*arguments, "--resume", checkpoint_path)


@pytest.mark.parametrize("option", ["--resume", "--init"])
def test_loading_checkpoint_does_not_execute_pickled_code(run_expecting_error, option):
    torch.save({"syn2real": SideEffectPickle()}, "model.ckpt")
    assert "not a syn2real checkpoint" in run_expecting_error(*create_train_arguments("ddim", option, "model.ckpt"))
    assert not Path("ran").exists()
