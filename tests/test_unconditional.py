"""The paper's models: the unconditional generators, the labeling of their samples, and the ResNet-50 detector."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import EXPERIMENTS, TINY
from speedups import reduce_evaluation
from torchvision.models.detection import maskrcnn_resnet50_fpn

import syn2real
from syn2real.cli import main
from syn2real.commands import generate, training_job
from syn2real.config_loading import load_settings
from syn2real.datasets.images import read_grayscale, read_rgb
from syn2real.datasets.storage import open_dataset
from syn2real.models import MaskRCNN
from syn2real.models.detection_networks import FixedScaleTransform
from syn2real.models.diffusion import LINEAR_SCHEDULE, create_scheduler
from syn2real.models.generation import SampleGenerator
from syn2real.models.mask_rcnn import load_pretrained_weights
from syn2real.tracking.registry import load_checkpoint
from syn2real.tracking.store import create_client

pytestmark = pytest.mark.usefixtures("fast_evaluation")

SMALL_OVERRIDES = {
    "generator": {"steps": 4, "channels": [8, 16], "ddim_steps": 2},
    "detector": {"backbone": "test_resnet"},
}


def train_experiment(experiment, data, **generator_settings):
    overrides = SMALL_OVERRIDES | {"generator": SMALL_OVERRIDES["generator"] | generator_settings}
    return syn2real.train(EXPERIMENTS / f"{experiment}.yaml", data, out="out", preset="smoke", overrides=overrides)


@pytest.fixture(scope="module")
def dcgan_working_directory(chips, tmp_path_factory):
    """Contains a DCGAN and a detector in `out`, the DCGAN's `samples`, and the detector's labels in `labeled`."""
    working_directory = tmp_path_factory.mktemp("dcgan")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory)
        patch.setattr(training_job, "VALIDATION_COUNT", 1)
        reduce_evaluation(patch)
        syn2real.generate(train_experiment("dcgan", chips), chips, "samples", count=4)
        syn2real.label("samples", "labeled", model=train_experiment("mask_rcnn", chips), min_score=0.01)
    return working_directory


def test_linear_schedule_has_paper_betas():
    assert create_scheduler(LINEAR_SCHEDULE).betas.tolist() == pytest.approx(np.linspace(0.0001, 0.02, 1000), rel=1e-5)


@pytest.mark.parametrize(("experiment", "learning_rate"), [("dcgan", 2e-3), ("paper_ddim", 1e-2)])
def test_generator_learns_mean_color_of_suim(suim, experiment, learning_rate):
    settings = {"steps": 150, "image_px": 32, "batch_size": 6, "ddim_steps": 20, "learning_rate": learning_rate}
    model = train_experiment(experiment, suim, **settings)
    scenes = open_dataset(syn2real.generate(model, suim, "samples", count=16)).scenes
    red, _, blue = np.mean([read_rgb(scene.path) for scene in scenes], (0, 1, 2))
    assert blue > red + 40  # an untrained network generates gray


def test_epochs_count_training_objects_and_are_overridden_by_steps(chips):
    overrides = {"generator": {"channels": [8], "epochs": 3, "batch_size": 4}, "dataset.train_objects": 5}
    model = syn2real.train(EXPERIMENTS / "dcgan.yaml", chips, preset="smoke", overrides=overrides)
    assert load_checkpoint(model, "generator").step == 8  # 3 epochs of 10 chips, in batches of 4
    assert load_settings("cpu", EXPERIMENTS / "dcgan.yaml", {"generator.steps": 7}).generator.epochs is None


def test_interrupted_dcgan_resumes_to_same_weights(chips, dcgan_working_directory, interrupt_at_step_2):
    with pytest.raises(KeyboardInterrupt):
        train_experiment("dcgan", chips)
    resumed = load_checkpoint(train_experiment("dcgan", chips), "generator")
    uninterrupted = load_checkpoint(dcgan_working_directory / "out/generator.ckpt", "generator")
    assert [optimizer["state"][0]["step"] for optimizer in resumed.content["optimizer_states"]] == [4, 4]
    torch.testing.assert_close(resumed.content["state_dict"], uninterrupted.content["state_dict"])


def test_interrupted_generate_reuses_complete_batches(chips, dcgan_working_directory, monkeypatch):
    model, generated_indices = dcgan_working_directory / "out/generator.ckpt", []
    original_call, original_write = SampleGenerator.__call__, generate.write_png
    uninterrupted = open_dataset(syn2real.generate(model, chips, "uninterrupted", count=300))

    def interrupt_at_image_270(path, image):
        if path.stem.endswith("270"):
            path.write_bytes(b"truncated")
            raise KeyboardInterrupt
        original_write(path, image)

    def record_indices(self, indices):
        generated_indices.extend(indices)
        return original_call(self, indices)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generate, "write_png", interrupt_at_image_270)
        syn2real.generate(model, chips, "resumed", count=300)
    monkeypatch.setattr(SampleGenerator, "__call__", record_indices)
    resumed = open_dataset(syn2real.generate(model, chips, "resumed", count=300))
    assert resumed.compute_fingerprint() == uninterrupted.compute_fingerprint()
    assert generated_indices == list(range(256, 300))


def test_train_and_evaluate_log_same_generator_metrics(
    chips, dcgan_working_directory, smoke_run_directory, tmp_path, monkeypatch
):
    options = {"count": 8, "overrides": {"quality.features": "pixels"}}
    inpainting_metrics = syn2real.evaluate(
        smoke_run_directory / "dataset", smoke_run_directory / "generator.ckpt", tmp_path / "inpainting", **options
    )
    monkeypatch.chdir(dcgan_working_directory)
    metrics = syn2real.evaluate(chips, "models:/dcgan@best", tmp_path / "dcgan", **options)
    training_metrics = create_client().get_run(create_client().get_model_version("dcgan", 1).run_id).data.metrics
    assert {"pixels/fid", "pixels/kid_floor", "orr", "snr_db", "copied", "seconds_per_image"} <= metrics.keys()
    assert {f"monitor/{name}" for name in metrics} <= training_metrics.keys()
    assert inpainting_metrics.keys() == metrics.keys()


def test_detector_trains_on_samples_only_after_labeling(chips, dcgan_working_directory, run_expecting_error):
    arguments = ["train", EXPERIMENTS / "mask_rcnn.yaml", "--data", chips, *TINY]
    labeled_directory = dcgan_working_directory / "labeled"
    assert "has no labels yet" in run_expecting_error(*arguments, "--mix", dcgan_working_directory / "samples")
    assert "no --mix" in run_expecting_error(*arguments, "--detector.use_real", "false")
    assert "might leak" in run_expecting_error(*arguments, "--mix", labeled_directory, "--dataset.train_objects", 3)
    annotations = json.loads((labeled_directory / "annotations.json").read_text())["annotations"]
    assert {annotation["mask_source"] for annotation in annotations} == {"model-labelled"}
    assert main([*map(str, arguments), "--mix", str(labeled_directory), "--detector.use_real", "false"]) == 0


def test_label_imports_corrections_and_marks_only_unchanged_masks_as_derived(
    dcgan_working_directory, run_expecting_error
):
    labeled_directory = dcgan_working_directory / "labeled"
    with zipfile.ZipFile(syn2real.export(labeled_directory, "export")) as archive:
        document = json.loads(archive.read("annotations/instances_default.json"))
        assert len(archive.namelist()) == 5

    def create_polygon_annotation(annotation_id, x, y, width, height):
        polygon = [x, y, x + width, y, x + width, y + height, x, y + height]
        geometry = {"bbox": [x, y, width, height], "segmentation": [polygon]}
        return {"id": annotation_id, "image_id": 11, "category_id": 1} | geometry

    # As an annotation tool exports it: new IDs and directories, polygons, no custom fields, and one image deleted.
    unchanged = create_polygon_annotation(0, *document["annotations"][0]["bbox"])
    document["annotations"] = [unchanged, create_polygon_annotation(1, 1, 1, 62, 1)]
    document["images"] = [
        image | {"id": image["id"] + 10, "file_name": f"task/{image['file_name']}"} for image in document["images"][:3]
    ]
    Path("corrections.json").write_text(json.dumps(document))
    original = open_dataset(labeled_directory)
    corrected = open_dataset(syn2real.label(labeled_directory, "corrected", corrections="corrections.json"))
    is_derived = [[instance.mask_is_derived for instance in scene.instances] for scene in corrected.scenes]
    assert is_derived == [[True, False], [], []]
    assert corrected.scenes[0].instances[1].mask.values.sum() == 62
    assert corrected.source_scenes == original.source_scenes
    assert (read_grayscale(corrected.scenes[2].path) == read_grayscale(original.scenes[2].path)).all()

    document["images"][1]["file_name"] = "unknown.png"
    Path("corrections.json").write_text(json.dumps(document))
    error_line = run_expecting_error("label", labeled_directory, "--corrections", "corrections.json", "--out", "other")
    assert "unknown.png" in error_line


def test_paper_detector_loads_weights_in_published_coco_format():
    coco_weights = maskrcnn_resnet50_fpn(weights=None, weights_backbone=None).state_dict()
    # The published file has frozen batch norm, and torchvision's layer names from 2019.
    legacy_names = {"rpn.head.conv.0.0.": "rpn.head.conv."}
    for index in range(4):
        legacy_names[f"mask_head.{index}.0."] = f"mask_head.mask_fcn{index + 1}."
        legacy_names |= {f"{kind}_blocks.{index}.0.": f"{kind}_blocks.{index}." for kind in ("inner", "layer")}

    def get_legacy_name(name):
        return next((name.replace(new, old) for new, old in legacy_names.items() if new in name), name)

    published = {get_legacy_name(name): value for name, value in coco_weights.items() if "num_batches" not in name}
    torch.save(published, "coco.pth")
    weights = load_pretrained_weights("resnet50_fpn", backbone="", pretrained=True, file="coco.pth")
    network = MaskRCNN(["a"], architecture="resnet50_fpn").network
    missing_layers = {name.split(".")[-2] for name in network.load_state_dict(weights, strict=False).missing_keys}
    assert missing_layers == {"cls_score", "bbox_pred", "mask_fcn_logits"}
    for name in ("rpn.head.conv.0.0.weight", "roi_heads.mask_head.3.0.weight", "backbone.body.layer4.2.conv3.weight"):
        assert torch.equal(network.state_dict()[name], coco_weights[name])


def test_fixed_scale_transform_upscales_targets_and_restores_boxes():
    mask = torch.zeros(1, 16, 24, dtype=torch.uint8)
    mask[0, 2:6, 8:20] = 1
    boxes, transform = torch.tensor([[8.0, 2, 20, 6]]), FixedScaleTransform()
    images, (target,) = transform([mask.float()], [{"boxes": boxes, "masks": mask}])
    assert target["boxes"].tolist() == [[32, 8, 80, 24]]
    assert ((images.tensors[0, 0] > 0) == target["masks"][0]).float().mean() > 0.999
    assert torch.equal(transform.postprocess([target])[0]["boxes"], boxes)
