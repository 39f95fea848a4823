"""Training a detector, choosing its threshold, and evaluating it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from syn2real.commands.detector_evaluation import (
    add_false_alarms_per_km2,
    draw_overlay_grid,
    evaluate_test_split,
    predict_scenes,
    publish_detector_metrics,
    save_figures,
)
from syn2real.commands.training_job import TrainingJob
from syn2real.datamodules.composites import REAL_SLOT_COUNT, CompositeSampler
from syn2real.datamodules.mixed import MixedDataModule
from syn2real.datasets.images import write_png
from syn2real.metrics.detection import DetectionCurve, DetectionMetrics, evaluate_detections, matches_by_distance
from syn2real.models.detector import Detector
from syn2real.models.loading import create_model, get_model_class, load_module
from syn2real.models.mask_rcnn import MaskRCNN
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, count_objects
from syn2real.synthesis.compositing import composite_batch
from syn2real.training.checkpoints import Checkpoint
from syn2real.visualization.images import arrange_grid, draw_masks

MONITORED_SCENE_COUNT = 16
MONITORING_THRESHOLD = 0.5
CHIPS_FILE = "training_chips.png"
UNVALIDATED_THRESHOLD = 0.3  # with no labels to choose one on
MIN_THRESHOLD = 0.05  # applies even if the validation scenes give no false alarms


def train_detector(job: TrainingJob) -> Path:
    """Train, evaluate and register a detector, and return the path of its checkpoint.

    Args:
        job: The job. Whatever part of it is already complete is skipped.
    """
    datamodule = create_datamodule(job)
    model = _create_detector(job, datamodule)
    datamodule.build_datasets(model.input_spec)
    if datamodule.is_label_free:
        metres_per_px: float | None = datamodule.unlabelled_scale[1]
    else:
        metres_per_px = datamodule.train_sampler.get_pixel_m(job.settings.dataset.metres_per_px)
    # The median anchor is the same size, rounded. Recordings are scaled by it in every checkpoint format.
    anchors = model.hparams.get("anchors")
    object_px = anchors["sizes"][1] if anchors and len(anchors["sizes"]) == 3 else datamodule.object_px
    monitored = [scene for scene in job.dataset.get_split("validation") if scene.instances][:MONITORED_SCENE_COUNT]
    with job.track(model, datamodule, metres_per_px=metres_per_px, object_px=object_px) as (run, metadata):

        def on_validation(step: int) -> None:
            if not monitored:
                return
            predictions = predict_scenes(model, monitored)
            run.log_metrics("monitor", evaluate_detections(monitored, predictions, MONITORING_THRESHOLD).metrics, step)
            overlays = draw_overlay_grid(monitored, predictions, MONITORING_THRESHOLD)
            run.log_image(
                "overlays", overlays, step, f"Validation labels, and contacts from score {MONITORING_THRESHOLD}"
            )

        if not job.checkpoint_path.exists():
            if isinstance(chips := getattr(datamodule.train_dataset, "factory", None), CompositeSampler):
                write_png(job.directory / CHIPS_FILE, _draw_chips(chips))
                run.log_file(job.directory / CHIPS_FILE)
            _finalize_checkpoint(job, job.fit(model, datamodule, run, metadata, on_validation))
        scores = Checkpoint.read(job.checkpoint_path, "detector").metadata.scores
        if scores:
            publish_detector_metrics(
                run, {split: DetectionMetrics(**values) for split, values in scores.items()}, job.directory
            )
    return job.checkpoint_path


def create_datamodule(job: TrainingJob) -> MixedDataModule:
    """Return the data of a detector's job.

    Args:
        job: The job.
    """
    settings = job.settings.detector
    return MixedDataModule(
        job.dataset,
        synthetic=job.mix,
        sources=settings.sources or (),
        targets_file=settings.targets_file,
        synthetic_fraction=settings.synthetic_share,
        use_real=settings.use_real,
        sampling=asdict(job.settings.sampling),
        augmentation=asdict(job.settings.augmentation),
        **job.datamodule_options,
    )


def _draw_chips(sampler: CompositeSampler) -> np.ndarray:
    """Draw training chips as the detector sees them, with the masks of synthetic and real objects."""
    batch = default_collate([sampler(np.random.default_rng(index)) for index in range(24)])
    images, labels = composite_batch(batch, with_augmentation=False)
    cells = []
    for image, chip_labels, masks in zip(images, labels, batch.masks.numpy(), strict=True):
        instances = [
            Instance(mask.extent, "", mask, is_synthetic=slot >= REAL_SLOT_COUNT)
            for slot in chip_labels.nonzero()[:, 0].tolist()
            if (mask := Mask.from_pixels(masks[slot]))
        ]
        cells.append(draw_masks((255 * image).byte().numpy(), instances, 2))
    return arrange_grid(cells, 6)


def _create_detector(job: TrainingJob, datamodule: MixedDataModule) -> Detector:
    settings = job.settings.detector
    hparams: dict[str, Any] = {"learning_rate": settings.learning_rate, "single_pass": settings.look_once}
    hparams["weight_decay"] = settings.weight_decay
    if issubclass(get_model_class(job.settings, "detector"), MaskRCNN):
        hparams |= {"architecture": settings.network, "backbone": settings.backbone}
        hparams |= {} if settings.use_range else {"uses_range": False}
        if job.initial or job.resume:
            hparams["pretrained"] = False
        else:
            hparams |= {"pretrained": settings.pretrained, "backbone_file": settings.backbone_file}
    torch.manual_seed(job.settings.seed)
    model = create_model(job.settings, "detector", datamodule, **hparams)
    if job.initial:
        job.initial.load_initial_weights(model, job.settings)
    return model


def _finalize_checkpoint(job: TrainingJob, checkpoint: Checkpoint) -> None:
    """Write the checkpoint with its threshold and metrics. The threshold depends on validation scenes alone."""
    detector, settings = load_module(checkpoint), job.settings.detector
    validation, test = job.dataset.get_split("validation"), job.dataset.get_split("test")
    if not validation:
        metadata = replace(checkpoint.metadata, threshold=settings.threshold or UNVALIDATED_THRESHOLD)
        return replace(checkpoint, metadata=metadata).write(job.checkpoint_path)
    predictions = predict_scenes(detector, validation)
    curve = DetectionCurve.from_scenes(validation, predictions, matches_by_distance)
    threshold = settings.threshold or curve.find_threshold(settings.false_alarms_per_scene, MIN_THRESHOLD)
    metrics = {"validation": evaluate_detections(validation, predictions, threshold)}
    if count_objects(test):
        metrics["test"] = evaluate_test_split(job.dataset, predict_scenes(detector, test), threshold, job.directory)
    for split, scenes in (("validation", validation), ("test", test)):
        if split in metrics:
            add_false_alarms_per_km2(metrics[split], scenes, detector.preprocessing, checkpoint.metadata.metres_per_px)
    save_figures(job.directory, metrics, draw_overlay_grid(validation, predictions, threshold))
    scores = {split: asdict(values) for split, values in metrics.items()}
    replace(checkpoint, metadata=replace(checkpoint.metadata, threshold=threshold, scores=scores)).write(
        job.checkpoint_path
    )
