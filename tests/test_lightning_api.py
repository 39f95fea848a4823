"""The models and DataModules in a plain Trainer."""

import csv
import lzma
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import syn2real
from syn2real.datamodules import MixedDataModule, SonarDataModule, SUIMDataModule
from syn2real.datasets.storage import open_dataset
from syn2real.errors import InputError
from syn2real.models import DCGAN, InpaintingDiffusion, MaskRCNN, UnconditionalDiffusion

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

TINY_MODELS = {
    DCGAN: {"channels": [8, 16]},
    UnconditionalDiffusion: {"channels": [8, 8], "ddim_steps": 2},
    InpaintingDiffusion: {"channels": [8], "ddim_steps": 2},
    MaskRCNN: {"backbone": "test_resnet", "pretrained": False, "single_pass": True},
}
each_model = pytest.mark.parametrize("model_class", TINY_MODELS, ids=lambda model_class: model_class.__name__)


class BatchRecorder(Callback):
    def __init__(self):
        self.digests, self.learning_rates = [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        images = batch if torch.is_tensor(batch) else batch[0] if torch.is_tensor(batch[0]) else batch[0][0]
        self.digests.append(hash(images.numpy().tobytes()))
        self.learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    overrides = {"dataset": {"simulated_scenes": 8, "test": 0.15, "chip_px": 64}}
    return syn2real.prepare("simulated", tmp_path_factory.mktemp("data"), overrides=overrides)


def create_trainer(**options):
    defaults = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    defaults |= {"enable_model_summary": False, "limit_val_batches": 1, "num_sanity_val_steps": 0}
    return Trainer(**defaults | options)


def create_model(model_class, data):
    torch.manual_seed(0)
    return model_class.from_datamodule(data, **TINY_MODELS[model_class])


@each_model
def test_model_fits_tests_predicts_and_reloads_in_plain_trainer(model_class, dataset_directory):
    data = SonarDataModule(dataset_directory, batch_size=4, image_px=32, sample_count=3)
    model, recorder, saver = create_model(model_class, data), BatchRecorder(), ModelCheckpoint("saved")
    initial_weights = [parameter.clone() for parameter in model.parameters()]
    logger = CSVLogger("logs")
    trainer = create_trainer(
        max_steps=9, callbacks=[recorder, saver], logger=logger, log_every_n_steps=1, enable_checkpointing=True
    )
    trainer.fit(model, data)
    assert trainer.current_epoch > 1
    assert len(set(recorder.digests)) == trainer.global_step == 9
    assert not all(map(torch.equal, initial_weights, model.parameters(), strict=True))
    with Path(logger.log_dir, "metrics.csv").open() as file:
        assert sum(bool(row["train/loss"]) for row in csv.DictReader(file)) == 9
    assert "learning_rate" in Path(logger.log_dir, "hparams.yaml").read_text()
    (metrics,) = trainer.test(model, data, verbose=False)
    assert metrics and all(name.startswith("test/") and np.isfinite(value) for name, value in metrics.items())

    trainer.save_checkpoint("model.ckpt")
    reloaded = model_class.load_from_checkpoint("model.ckpt", "cpu", weights_only=True)
    first, second = (create_trainer().predict(module, data)[0] for module in (model, reloaded))
    if model_class is MaskRCNN:
        assert first[0].path == open_dataset(dataset_directory).get_split("test")[0].path
        first, second = ([(*contact.box, contact.score) for contact in batch[0].contacts] for batch in (first, second))
    else:
        assert (first.dtype, len(first), len(np.unique(first, axis=0))) == (np.uint8, 3, 3)
    assert len(first) and np.array_equal(first, second)


@each_model
def test_training_by_epochs_draws_new_examples_and_resumes(model_class, dataset_directory):
    data, recorder = SonarDataModule(dataset_directory, batch_size=8, image_px=32), BatchRecorder()
    saver = ModelCheckpoint("saved", save_top_k=-1)
    trainer = create_trainer(max_epochs=3, callbacks=[recorder, saver], enable_checkpointing=True)
    trainer.fit(create_model(model_class, data), data)
    batch_count = -(-len(data.train_sampler.objects) // 8)
    assert len(set(recorder.digests)) == trainer.global_step == 3 * batch_count
    if model_class is not DCGAN:
        assert recorder.learning_rates[-1] < 0.25 * recorder.learning_rates[0]

    resumed = BatchRecorder()
    create_trainer(max_epochs=3, callbacks=[resumed]).fit(
        create_model(model_class, data), data, ckpt_path=min(Path("saved").iterdir())
    )
    assert resumed.digests == recorder.digests[batch_count:]


def test_gradient_clipping_and_mixed_precision_work_together(dataset_directory):
    data = SonarDataModule(dataset_directory, batch_size=2, image_px=32)
    trainer = create_trainer(max_steps=1, gradient_clip_val=1.0, precision="bf16-mixed")
    trainer.fit(create_model(UnconditionalDiffusion, data), data)
    assert trainer.callback_metrics["train/loss"].isfinite()


def test_forward_works_on_new_models():
    assert DCGAN(channels=[8])(torch.randn(2, 100)).shape == (2, 1, 64, 64)
    noisy, timesteps = torch.randn(2, 1, 16, 16), torch.tensor([0, 999])
    assert UnconditionalDiffusion(channels=[8])(noisy, timesteps).shape == noisy.shape
    inpainting = InpaintingDiffusion(["a"], channels=[8])
    assert inpainting(noisy, timesteps, torch.ones(2, 4, 16, 16), torch.tensor([0, 0])).shape == noisy.shape

    detector, images = MaskRCNN(["a"], backbone="test_resnet", uses_range=True), torch.rand(2, 1, 48, 64)
    state = {name: value.clone() for name, value in detector.state_dict().items()}
    together, (alone,) = detector(images, min_score=0), detector(images[1:], min_score=0)
    assert together[1]["masks"].shape == (len(alone["boxes"]), 28, 28) and len(alone["boxes"])
    torch.testing.assert_close(together[1]["scores"], alone["scores"], atol=1e-4, rtol=0)
    assert detector.network.training  # restored, and batch norm has not learned from the images
    torch.testing.assert_close(detector.state_dict(), state)


def test_labelled_directory_is_split_as_prepare_splits_it_and_is_not_modified(write_yolo_dataset):
    directory = write_yolo_dataset()
    files = sorted(directory.rglob("*"))
    data = SonarDataModule(directory, batch_size=4)
    data.setup("fit")
    prepared = open_dataset(syn2real.prepare(directory, "prepared"))
    assert data.dataset.compute_fingerprint() == prepared.compute_fingerprint()
    assert sorted(directory.rglob("*")) == files
    chip, target = next(iter(data.train_dataloader()))[0]
    assert (chip.shape, set(target)) == ((1, 80, 80), {"boxes", "labels", "masks"})
    with pytest.raises(InputError, match="no test split"):
        data.test_dataloader()


def test_trainer_predict_and_test_agree_with_the_commands(smoke_run_directory, tmp_path):
    dataset, path = smoke_run_directory / "dataset", smoke_run_directory / "detector.ckpt"
    model, image = syn2real.load_model(path).cpu(), next((dataset / "images").iterdir())
    ((prediction,),) = create_trainer().predict(model, SonarDataModule(dataset, predict_directory=image))
    with syn2real.predict(image, path, tmp_path / "contacts", 0.01, contacts_only=True).open() as file:
        scores = [float(row["score"]) for row in csv.DictReader(file)]
    assert scores and [contact.score for contact in prediction.contacts] == pytest.approx(scores, abs=1e-6)

    data = SonarDataModule(dataset)
    for scene in data.dataset.get_split("validation"):
        scene.split = "test"
    (metrics,) = create_trainer().test(model, data, verbose=False)
    expected = syn2real.evaluate(dataset, path, tmp_path / "scores")
    assert {name: metrics[f"test/{name}"] for name in expected} == pytest.approx(expected)


def test_mixed_datamodule_adds_synthetic_images_and_refuses_leaks(smoke_run_directory, write_yolo_dataset):
    synthetic = smoke_run_directory / "synthetic"
    data = MixedDataModule(smoke_run_directory / "dataset", 4, synthetic=synthetic)
    data.setup("fit")
    assert len(data.train_dataset) == len(data.train_sampler.objects) + len(open_dataset(synthetic).scenes)
    with pytest.raises(InputError, match="leak"):
        MixedDataModule(write_yolo_dataset(), 4, synthetic=synthetic).setup("fit")


def test_suim_trains_an_rgb_generator(suim):
    data = SUIMDataModule(suim, batch_size=2, image_px=32, sample_count=2)
    model, trainer = create_model(DCGAN, data), create_trainer(max_epochs=1)
    trainer.fit(model, data)
    assert (trainer.global_step, trainer.predict(model, data)[0].shape) == (3, (2, 32, 32, 3))


def test_mismatched_model_and_data_are_refused(suim, dataset_directory):
    detector = MaskRCNN(["cone"], backbone="test_resnet")
    for model, data, expected in [
        (DCGAN(channels=[8]), SUIMDataModule(suim), "needs image_channels=3"),
        (DCGAN(channels=[8]), SonarDataModule(suim), "use SUIMDataModule"),
        (DCGAN(channels=[8]), MixedDataModule(dataset_directory), "the model's task is generation"),
        (detector, SonarDataModule(dataset_directory), "class cylinder is not one of the model's"),
        (detector, SonarDataModule("missing"), "missing: no such"),
    ]:
        with pytest.raises(InputError, match=expected):
            create_trainer(max_steps=1).fit(model, data)


def test_load_from_checkpoint_keeps_the_parameters_of_format_4():
    Path("old.ckpt").write_bytes(
        lzma.decompress((Path(__file__).parent / "stored/detector-format-4.ckpt.xz").read_bytes())
    )
    stored, model = torch.load("old.ckpt")["hyper_parameters"], MaskRCNN.load_from_checkpoint("old.ckpt")
    assert model.preprocessing.to_dict() == stored["framing"]
    assert (model.uses_range, model.single_pass) == (True, stored["looks_once"])


@pytest.mark.parametrize("backbone", ["swin_tiny_patch4_window7_224", "vit_tiny_patch16_224", "resnet18.no_such_tag"])
def test_unsuitable_backbone_gives_one_line(run_expecting_error, dataset_directory, backbone):
    line = run_expecting_error(
        "run", dataset_directory, "--out", "out", "--preset", "cpu", "--detector.backbone", backbone
    )
    assert line.startswith(f"syn2real: detector.backbone: {backbone} does not give features")
