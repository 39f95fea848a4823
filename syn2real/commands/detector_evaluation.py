"""Evaluating a detector on labelled scenes, for training, `evaluate` and studies."""

import math
import re
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np

from syn2real.console import print_message, track_progress
from syn2real.datasets.images import read_grayscale, write_png
from syn2real.files import write_json
from syn2real.inference.tiled import Predictor, predict_image
from syn2real.metrics.detection import MIN_EVALUATED_SCORE, DetectionMetrics, evaluate_with_matches
from syn2real.structures.scenes import Scene, SceneCollection
from syn2real.tracking.runs import Run
from syn2real.transforms.preprocessing import PreprocessingConfig
from syn2real.visualization.figures import plot_pd_by_split, plot_precision_curves
from syn2real.visualization.images import arrange_grid, draw_overlay

OVERLAY_SCENE_COUNT = 6
PD_CURVE_FILE, PRECISION_CURVE_FILE = "pd_curve.png", "precision_curve.png"
HEADLINE_METRICS = ("pd_1", "box_ap50")
PD_CURVE, IOU_CURVE, RECALL_CURVE = (
    "curve/pd_by_false_alarms_per_100_scenes",
    "curve/precision_by_iou_percent",
    "curve/precision_by_recall_percent",
)
OVERLAYS_FILE, SCORES_FILE = "overlays.png", "scores.json"
TEST_DETAILS_FILE, TEST_OVERLAYS_FILE = "test_details.json", "test_overlays.png"


def predict_scenes(
    detector: Predictor, scenes: list[Scene], description: str = "Evaluating", with_masks: bool = True
) -> list[Scene]:
    """Return copies of the scenes whose `instances` are the detections.

    Args:
        detector: The detector.
        scenes: The scenes. Their labels are not read.
        description: The text before the progress bar.
        with_masks: Whether to compute masks.
    """
    predict = partial(predict_image, detector, min_score=MIN_EVALUATED_SCORE, with_masks=with_masks)
    return [
        replace(scene, instances=predict(read_grayscale(scene.path), scene.is_waterfall, scale=scene.scale))
        for scene in track_progress(scenes, description, unit=" scenes", leave=False)
    ]


def evaluate_test_split(
    dataset: SceneCollection, predictions: list[Scene], threshold: float, directory: Path
) -> DetectionMetrics:
    """Return the test metrics, and write the matches and overlays that a study's report needs.

    Args:
        dataset: The labelled data.
        predictions: The detections in each scene of its test split.
        threshold: The detector's minimum score.
        directory: Receives the files.
    """
    targets = dataset.get_split("test")
    metrics, matches = evaluate_with_matches(targets, predictions, threshold)
    write_json(directory / TEST_DETAILS_FILE, asdict(matches))
    column_count = OVERLAY_SCENE_COUNT if dataset.is_chips else 3
    write_png(directory / TEST_OVERLAYS_FILE, draw_overlay_grid(targets, predictions, threshold, column_count))
    return metrics


def add_false_alarms_per_km2(
    metrics: DetectionMetrics, scenes: list[Scene], preprocessing: PreprocessingConfig, pixel_m: float | None
) -> None:
    """Add the false-alarm density at the threshold, if the area of every scene is known.

    Args:
        metrics: Modified in place.
        scenes: The scenes that they were measured on.
        preprocessing: The detector's scaling.
        pixel_m: Size of a pixel at working scale, if known.
    """
    areas_m2 = [
        math.prod(scene.size) * scene.metres_per_px**2
        if scene.metres_per_px
        else preprocessing.compute_area_m2(scene.size, scene.is_waterfall, pixel_m, scene.scale)
        for scene in scenes
    ]
    if all(areas_m2):
        false_alarm_count = metrics.metrics["false_alarms_at_threshold"] * len(scenes)
        metrics.metrics["false_alarms_per_km2"] = false_alarm_count / (sum(filter(None, areas_m2)) / 1e6)


def draw_overlay_grid(
    targets: list[Scene], predictions: list[Scene], threshold: float, column_count: int = 2
) -> np.ndarray:
    """Draw evenly spaced scenes that contain objects. The choice does not depend on the detections.

    Args:
        targets: The labelled scenes.
        predictions: The detections in each.
        threshold: The lowest score drawn.
        column_count: Columns of the grid.
    """
    pairs = [(target, prediction) for target, prediction in zip(targets, predictions, strict=True) if target.instances]
    side_px, overlays = min(640, 3 * max(targets[0].size)), []
    for target, prediction in pairs[:: max(1, len(pairs) // OVERLAY_SCENE_COUNT)][:OVERLAY_SCENE_COUNT]:
        detections = [detection for detection in prediction.instances if detection.score >= threshold]
        overlays.append(draw_overlay(read_grayscale(target.path), detections, target.instances, side_px))
    return arrange_grid(overlays, column_count)


def save_figures(directory: Path, metrics_by_split: dict[str, DetectionMetrics], overlays: np.ndarray) -> None:
    """Write the overlays, the Pd curve and the precision curve.

    Args:
        directory: Receives the files.
        metrics_by_split: One curve is drawn for each split.
        overlays: From `draw_overlay_grid`.
    """
    write_png(directory / OVERLAYS_FILE, overlays)
    plot_pd_by_split(metrics_by_split).savefig(directory / PD_CURVE_FILE, dpi=110)
    precisions = {split: metrics.precision_by_iou or [] for split, metrics in metrics_by_split.items()}
    plot_precision_curves(precisions).savefig(directory / PRECISION_CURVE_FILE, dpi=110)


def log_detection_metrics(run: Run, split: str, result: DetectionMetrics) -> None:
    """Log a split's scalars, and its curves as metrics whose step is the x coordinate, so that MLflow overlays runs.

    Args:
        run: Receives the metrics.
        split: Their prefix.
        result: The metrics.
    """
    run.log_metrics(split, result.metrics | {"threshold": result.threshold})
    run.log_metrics("headline", {f"{split}_{name}": result.metrics[name] for name in HEADLINE_METRICS})
    pd, ap50 = (result.metrics[name] for name in HEADLINE_METRICS)
    run.extend_description(f"**{split}**: Pd {pd:.2f} at 1 false alarm per scene, box AP50 {ap50:.2f}")
    class_keys: list[str] = []
    for label, precisions in (result.ap_by_class or {}).items():
        key = re.sub(r"[^\w-]", "_", label)[:100]  # MLflow restricts a metric's name
        class_keys.append(f"{key}_{len(class_keys)}" if key in class_keys else key)
        run.log_metrics(f"{split}/by_class", {f"{name}/{class_keys[-1]}": value for name, value in precisions.items()})
    curves = {
        PD_CURVE: dict(zip((round(100 * rate) for rate in result.false_alarm_rates[::5]), result.pd[::5], strict=True)),
        IOU_CURVE: dict(zip(range(50, 100, 5), result.precision_by_iou or [], strict=False)),
        RECALL_CURVE: dict(zip(range(0, 101, 2), (result.precision_by_recall or [])[::2], strict=False)),
    }
    for name, points in curves.items():
        run.logger.log_curve(f"{split}/{name}", points)


def publish_detector_metrics(run: Run, metrics_by_split: dict[str, DetectionMetrics], directory: Path) -> None:
    """Write, log and print the metrics, and log the figures that exist.

    Args:
        run: Receives the metrics and figures.
        metrics_by_split: The metrics.
        directory: Holds the figures, and receives scores.json.
    """
    write_json(directory / SCORES_FILE, {split: asdict(result) for split, result in metrics_by_split.items()})
    for name in (PD_CURVE_FILE, PRECISION_CURVE_FILE, OVERLAYS_FILE, SCORES_FILE):
        if (directory / name).exists():
            run.log_file(directory / name)
    for split, result in metrics_by_split.items():
        metrics = result.metrics
        log_detection_metrics(run, split, result)
        mask_summary = (
            f"mask AP50 {metrics['mask_ap50']:.2f}"
            if "mask_ap50" in metrics
            else f"mask AP50 {metrics['derived_mask_ap50']:.2f} against model-labelled masks"
        )
        print_message(
            f"{split}, {result.objects} objects in {result.scenes} scenes: box AP50 {metrics['box_ap50']:.2f} "
            f"({metrics['pooled_ap50']:.2f} with classes pooled), {mask_summary}, "
            f"Pd {metrics['pd_1']:.2f} at 1 false alarm a scene"
        )
        if "false_alarms_per_km2" in metrics:
            pd, density = metrics["pd_at_threshold"], metrics["false_alarms_per_km2"]
            print_message(f"  at the threshold, Pd {pd:.2f} and {density:,.0f} false alarms a km²")
