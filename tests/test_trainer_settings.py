"""The `trainer`, `sampling` and `augmentation` settings, and resuming with no settings given."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning import Callback
from processes import DDIM_CONFIG

import syn2real
from syn2real.datamodules import MixedDataModule
from syn2real.models import MaskRCNN
from syn2real.synthesis.compositing import composite_batch
from syn2real.tracking.registry import load_checkpoint
from syn2real.tracking.store import create_client

pytestmark = pytest.mark.usefixtures("fast_evaluation")


class RecordingCallback(Callback):
    events = []  # noqa: RUF012

    def __init__(self, stop_at_step=None):
        self.stop_at_step = stop_at_step
        self.events.clear()

    def on_train_batch_end(self, trainer, module, *_):
        self.events.append(("batch", trainer.global_step))
        decay = trainer.optimizers[0].param_groups[0]["weight_decay"]
        type(self).settings = trainer.precision, trainer.gradient_clip_val, trainer.train_dataloader.num_workers, decay
        trainer.should_stop |= trainer.global_step == self.stop_at_step

    def on_validation_start(self, trainer, module):
        if trainer.state.fn == "fit":
            self.events.append(("validation", trainer.global_step))


def train(data, out, callback_args=None, generator=None, **trainer):
    callbacks = [{"class_path": f"{__name__}.RecordingCallback", "init_args": callback_args or {}}]
    generator = {"network": "unet", "image_px": 32, "channels": [8]} | (generator or {})
    overrides = {"generator": generator, "trainer": trainer | {"callbacks": callbacks}}
    return load_checkpoint(syn2real.train(DDIM_CONFIG, data, out=out, preset="smoke", overrides=overrides), None)


def have_equal_weights(first, second):
    return all(value.equal(second.content["state_dict"][name]) for name, value in first.content["state_dict"].items())


def test_settings_reach_the_trainer_and_the_run(chips):
    options = {"precision": "bf16-mixed", "gradient_clip_val": 0.5, "num_workers": 1, "val_check_interval": 3}
    checkpoint = train(chips, "out", generator={"weight_decay": 0.2}, accumulate_grad_batches=2, **options)
    assert RecordingCallback.settings == ("bf16-mixed", 0.5, 1, 0.2)
    assert [step for event, step in RecordingCallback.events if event == "batch"] == [0, 1, 1, 2, 2, 3, 3, 4]
    assert [step for event, step in RecordingCallback.events if event == "validation"] == [3]
    run = create_client().get_run(checkpoint.metadata.run_id).data
    assert (run.params["trainer.gradient_clip_val"], run.params["generator.weight_decay"]) == ("0.5", "0.2")
    assert run.metrics["speed/examples_per_second"] > 0 and run.metrics["system/system_memory_usage_megabytes"] > 100


def test_accumulation_continues_exactly_after_an_interrupt(chips):
    expected = train(chips, "whole", accumulate_grad_batches=3)
    with pytest.MonkeyPatch.context() as patch:

        def interrupt(self, trainer, *_):
            if trainer.global_step == 2:
                raise KeyboardInterrupt

        patch.setattr("syn2real.training.callbacks.SAVE_EVERY_STEPS", 1)
        patch.setattr(RecordingCallback, "on_train_batch_start", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(chips, "parts", accumulate_grad_batches=3)
    assert load_checkpoint("parts/generator/last.ckpt", None).step == 2
    assert have_equal_weights(train(chips, "parts", accumulate_grad_batches=3), expected)


def test_early_stopping_and_callbacks_give_a_finished_model(chips):
    generator = {"steps": 50, "learning_rate": 1e-30}  # the validation loss cannot fall
    checkpoint = train(chips, "a", generator=generator, val_check_interval=2, early_stopping_patience=2)
    assert (checkpoint.step, checkpoint.is_finished) == (6, True)
    checkpoint = train(chips, "b", {"stop_at_step": 3}, generator)
    assert (checkpoint.step, checkpoint.is_finished) == (3, True)


def test_compilation_traces_the_training_step(chips, monkeypatch):
    graphs = []
    backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    assert have_equal_weights(train(chips, "compiled", compile=True), train(chips, "eager"))
    assert any("conv2d" in graph.code for graph in graphs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--trainer.callbacks", "[{class_path: pathlib.Path}]"], "must be a subclass of lightning.Callback"),
        (["--trainer.callbacks", "[{class_path: lightning.Callback, init_args: {x: 1}}]"], "cannot create"),
        (["--trainer.callbacks", "[{class_path: a.B, args: 1}]"], "trainer.callbacks has no field args"),
        (["--generator.network", "dcgan", "--trainer.gradient_clip_val", "1"], "a DCGAN has no"),
    ],
)
def test_invalid_trainer_settings_give_one_line(chips, run_expecting_error, options, message):
    assert message in run_expecting_error("train", DDIM_CONFIG, "--data", chips, "--preset", "smoke", *options)


def test_sampling_and_augmentation_settings_change_the_chips(smoke_run_directory):
    def create_batch(**settings):
        data = MixedDataModule(smoke_run_directory / "dataset", 16, sources=["pasted"], **settings)
        data.build_datasets(MaskRCNN.from_datamodule(data, backbone="test_resnet", pretrained=False).input_spec)
        return next(iter(data.train_dataloader()))

    disabled = dict.fromkeys(["intensity_strength", "blur_probability", "texture_probability"], 0)
    for batch, is_default in (
        (create_batch(), True),
        (create_batch(augmentation=disabled, sampling={"decoy_fraction": 1}), False),
    ):
        (augmented, labels), (plain, _) = (composite_batch(batch, is_augmented) for is_augmented in (True, False))
        assert ((augmented - plain).abs().max() > 0.001, labels[:, -2:].any()) == (is_default, is_default)


def test_resume_takes_everything_from_the_checkpoint(smoke_run_directory, tmp_path, monkeypatch, run_expecting_error):
    monkeypatch.chdir(tmp_path)
    for name in ("dataset", "synthetic"):
        shutil.copytree(smoke_run_directory / name, name)
    config = Path("detector.yaml")
    config.write_text("model: detector\ndetector: {batch_size: 8, steps: 50}")
    overrides = {"experiment": "harbour", "detector": {"backbone": "test_resnet", "batch_size": 2, "steps": 2}}
    first = syn2real.train(config, "dataset", "synthetic", seed=3, preset="smoke", overrides=overrides)
    first, resumed = (
        load_checkpoint(path, None) for path in (first, syn2real.train(config, resume="models:/detector@last"))
    )
    assert resumed.step == 4 and resumed.metadata.settings == first.metadata.settings | {"detector.steps": 4}
    for name in ("dataset_fingerprint", "mix_fingerprints", "other_settings"):
        assert getattr(resumed.metadata, name) == getattr(first.metadata, name)

    arguments = ["train", config, "--resume", "models:/detector@last"]
    config.write_text("model: detector\ndetector: {batch_size: 6, steps: 50}")
    assert "seed 3, not 1; detector.batch_size 2, not 6" in run_expecting_error(*arguments, "--seed", 1)
    Path("dataset").rename("moved")
    assert f"its data was in {tmp_path / 'dataset'}, which no longer exists" in run_expecting_error(*arguments)
