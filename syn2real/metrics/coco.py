"""Per-class matching with pycocotools, COCO average precision, and the paper's metrics (its Eq. 8 and Table III).

The metric that the paper calls AP is plain precision, so recall is reported with it.
"""

import contextlib
import io
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from syn2real.datasets.formats.coco import build_coco_annotations, build_coco_index
from syn2real.structures.scenes import Scene

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
REPORTED_IOU_INDICES = {50: 0, 75: 5, 90: 8}  # IoU in percent -> index in IOU_THRESHOLDS


@dataclass(frozen=True)
class CocoMatches:
    """Per-class matches, from which any resampling of the scenes can be scored.

    Predictions are sorted by descending score. The field names are keys of test_details.json.

    Attributes:
        scenes: Scene index of each prediction.
        classes: Class index of each prediction.
        scores: Confidence score of each prediction.
        hits: For each prediction, whether it is a true positive at each of `IOU_THRESHOLDS`.
        objects: Ground-truth object counts, indexed by scene and then by class.
    """

    scenes: list[int]
    classes: list[int]
    scores: list[float]
    hits: list[list[bool]]
    objects: list[list[int]]

    @classmethod
    def from_scenes(cls, targets: list[Scene], predictions: list[Scene], iou_type: str) -> CocoMatches:
        """Match predictions to the ground truth with `COCOeval`.

        Args:
            targets: Scenes with ground-truth instances.
            predictions: The same scenes, in the same order, with predicted instances.
            iou_type: "bbox" to match boxes, or "segm" to match masks.
        """
        class_names = list_class_names(targets + predictions)
        rows: list[Any] = [
            (int(result["image_id"]) - 1, int(result["category_id"]) - 1, float(score), is_true_positive.tolist())
            for result in _run_coco_evaluation(class_names, targets, predictions, iou_type)
            for score, is_true_positive in zip(result["dtScores"], result["dtMatches"].T > 0, strict=True)
        ]
        rows.sort(key=lambda row: -row[2])
        label_counts = [Counter(instance.label for instance in scene.instances) for scene in targets]
        object_counts = [[counts[name] for name in class_names] for counts in label_counts]
        scene_indices, class_indices, scores, true_positives = ([row[column] for row in rows] for column in range(4))
        return cls(scene_indices, class_indices, scores, true_positives, object_counts)

    def get_true_positive_matrix(self) -> np.ndarray:
        """Return `hits` as a boolean array of shape (predictions, IoU thresholds)."""
        return np.array(self.hits, bool).reshape(-1, len(IOU_THRESHOLDS))


def compute_average_precisions(matches: CocoMatches, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Compute COCO's 101-point average precision, averaged over the classes that have ground truth.

    Args:
        matches: Box or mask matches.
        weights: Multiplicity of each scene, of shape (resamples, scenes).

    Returns:
        "ap", "ap50" and "ap75", each of shape (resamples,).
    """
    class_counts = (weights @ np.array(matches.objects) > 0).sum(1, keepdims=True)
    ap_by_iou = compute_class_average_precisions(matches, weights).sum(0) / class_counts.clip(min=1)
    return {"ap": ap_by_iou.mean(1), "ap50": ap_by_iou[:, 0], "ap75": ap_by_iou[:, 5]}


def compute_class_average_precisions(matches: CocoMatches, weights: np.ndarray) -> np.ndarray:
    """Compute COCO's 101-point average precision, of shape (classes, resamples, IoU thresholds).

    Args:
        matches: Box or mask matches.
        weights: Multiplicity of each scene, of shape (resamples, scenes).
    """
    object_counts, true_positive_matrix = weights @ np.array(matches.objects), matches.get_true_positive_matrix()
    ap = np.zeros((object_counts.shape[1], len(weights), len(IOU_THRESHOLDS)))
    for class_index, class_object_count in enumerate(object_counts.T):
        is_in_class = np.array(matches.classes) == class_index
        prediction_weights = weights[:, np.array(matches.scenes, int)[is_in_class]]
        cumulative_predictions = prediction_weights.cumsum(1)
        for iou_index, is_true_positive in enumerate(true_positive_matrix[is_in_class].T):
            cumulative_true_positives = prediction_weights[:, is_true_positive].cumsum(1)
            precision = cumulative_true_positives / cumulative_predictions[:, is_true_positive].clip(min=1)
            interpolated_precision = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
            recall = cumulative_true_positives / class_object_count[:, None].clip(min=1)
            recall_steps = np.diff(np.searchsorted(RECALL_THRESHOLDS, recall, side="right"), prepend=0)
            ap[class_index, :, iou_index] = (interpolated_precision * recall_steps).sum(1) / len(RECALL_THRESHOLDS)
    return ap


def list_class_names(scenes: list[Scene]) -> list[str]:
    """Return the names that CocoMatches' class indices refer to.

    Args:
        scenes: The targets and the predictions together.
    """
    return sorted({instance.label for scene in scenes for instance in scene.instances})


def compute_aupc(precisions: ArrayLike) -> np.ndarray:
    """Compute the area under the precision-IoU curve by the trapezoidal rule.

    The paper gives no formula; this one reproduces its Table III.

    Args:
        precisions: Precision at IoU 0.5, 0.75 and 0.9, of shape (..., 3).
    """
    return np.asarray(np.trapezoid(np.asarray(precisions), [percent / 100 for percent in REPORTED_IOU_INDICES]))


def compute_precision_by_iou(matches: CocoMatches, threshold: float, weights: np.ndarray) -> np.ndarray:
    """Compute TP / (TP + FP), the paper's Eq. 8, which is 0 when there are no predictions.

    Args:
        matches: Box or mask matches.
        threshold: Minimum score of a counted prediction.
        weights: Multiplicity of each scene, of shape (resamples, scenes).

    Returns:
        Precision of shape (resamples, IoU thresholds).
    """
    prediction_weights = _get_prediction_weights(matches, threshold, weights)
    prediction_count = prediction_weights.sum(1, keepdims=True)
    return prediction_weights @ matches.get_true_positive_matrix() / prediction_count.clip(min=1)


def compute_paper_metrics(matches: CocoMatches, threshold: float, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Compute the columns of the paper's Table III, and recall at IoU 0.5.

    Args:
        matches: Box or mask matches.
        threshold: Minimum score of a counted prediction.
        weights: Multiplicity of each scene, of shape (resamples, scenes).

    Returns:
        Arrays of shape (resamples,), by metric name.
    """
    precision = compute_precision_by_iou(matches, threshold, weights)
    reported = precision[:, list(REPORTED_IOU_INDICES.values())]
    object_count = weights @ np.sum(matches.objects, axis=1)
    prediction_weights = _get_prediction_weights(matches, threshold, weights)
    return {
        **{f"precision_{percent}": values for percent, values in zip(REPORTED_IOU_INDICES, reported.T, strict=True)},
        "precision_50_95": precision.mean(1),
        "precision_mean": reported.mean(1),
        "aupc": compute_aupc(reported),
        "recall_50": prediction_weights @ matches.get_true_positive_matrix()[:, 0] / object_count.clip(min=1),
    }


def _run_coco_evaluation(
    class_names: list[str], targets: list[Scene], predictions: list[Scene], iou_type: str
) -> list[dict]:
    index = build_coco_index(class_names, targets, [scene.path.name for scene in targets])
    coco_targets, coco_predictions = COCO(), COCO()
    # The datasets are assigned directly, because `loadRes` crashes when there are no predictions.
    coco_targets.dataset = index | {"annotations": build_coco_annotations(class_names, targets)}
    coco_predictions.dataset = index | {
        "annotations": build_coco_annotations(class_names, predictions, include_scores=True)
    }
    with contextlib.redirect_stdout(io.StringIO()):
        coco_targets.createIndex()
        coco_predictions.createIndex()
        evaluation = COCOeval(coco_targets, coco_predictions, iou_type)
        # The default limit of 100 detections per image would drop most objects of a mosaic.
        evaluation.params.maxDets = [max(len(scene.instances) for scene in predictions) + 1]
        evaluation.params.areaRng = [[0, float("inf")]]  # no breakdown by object size
        evaluation.evaluate()
    return [result for result in evaluation.evalImgs if result]


def _get_prediction_weights(matches: CocoMatches, threshold: float, weights: np.ndarray) -> np.ndarray:
    """Return each prediction's scene weight, or 0 if its score is below `threshold`."""
    return weights[:, np.array(matches.scenes, int)] * (np.array(matches.scores) >= threshold)
