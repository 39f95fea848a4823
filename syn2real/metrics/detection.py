"""Detector evaluation: class-agnostic Pd against false alarms, combined with the per-class metrics of `coco`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from syn2real.metrics.coco import (
    CocoMatches,
    compute_average_precisions,
    compute_class_average_precisions,
    compute_paper_metrics,
    compute_precision_by_iou,
    list_class_names,
)
from syn2real.structures.boxes import Box, Size, compute_iou, get_box_area, get_box_center, get_box_size
from syn2real.structures.scenes import Instance, Scene, count_objects

MIN_MATCH_RADIUS_FRACTION = 0.012  # of the image's shorter side
FALSE_ALARM_RATES = (0.1, 0.25, 0.5, 1, 4)  # per scene
MIN_EVALUATED_SCORE = 0.01  # the lowest score that curves and average precisions include
DERIVED_PREFIX = "derived_"  # marks metrics against model-labelled masks, so the caveat appears wherever they do

MatchingRule = Callable[[Box, Box, Size], bool]


@dataclass(frozen=True)
class DetectionCurve:
    """Class-agnostic matches, from which any resampling of the scenes can be scored.

    Predictions are sorted by descending score. The field names are keys of test_details.json.

    Attributes:
        scores: Confidence score of each prediction.
        scenes: Scene index of each prediction.
        is_hit: Whether each prediction is a true positive.
        objects: Ground-truth object count of each scene.
    """

    scores: list[float]
    scenes: list[int]
    is_hit: list[bool]
    objects: list[int]

    @classmethod
    def from_scenes(cls, targets: list[Scene], predictions: list[Scene], rule: MatchingRule) -> DetectionCurve:
        """Match predictions to the ground truth, ignoring classes.

        Args:
            targets: Scenes with ground-truth instances.
            predictions: The same scenes, in the same order, with predicted instances.
            rule: `matches_by_iou` or `matches_by_distance`.
        """
        rows: list[Any] = [
            (contact.score, scene_index, target_index is not None)
            for scene_index, (target, prediction) in enumerate(zip(targets, predictions, strict=True))
            for contact, target_index in match_detections(target, prediction.instances, rule)
        ]
        rows.sort(key=lambda row: -row[0])
        scores, scene_indices, is_true_positive = ([row[column] for row in rows] for column in range(3))
        return cls(scores, scene_indices, is_true_positive, [len(scene.instances) for scene in targets])

    def compute_average_precision(self, weights: np.ndarray) -> np.ndarray:
        """Compute the area under the interpolated precision-recall curve, at all points rather than COCO's 101.

        Args:
            weights: Multiplicity of each scene, of shape (resamples, scenes).

        Returns:
            An array of shape (resamples,).
        """
        true_positives, false_alarms = self._count_at_true_positives(weights)
        precision = true_positives.cumsum(1) / (true_positives.cumsum(1) + false_alarms).clip(min=1)
        interpolated_precision = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        return (interpolated_precision * true_positives).sum(1) / (weights @ self.objects).clip(min=1)

    def compute_precision_by_recall(self) -> list[float]:
        """Return the interpolated precision at each whole percent of recall, which is 0 beyond the highest recall."""
        true_positives = np.cumsum(self.is_hit)
        precisions = true_positives / np.arange(1, len(true_positives) + 1)
        return [
            float(precisions[100 * true_positives >= percent * sum(self.objects)].max(initial=0))
            for percent in range(101)
        ]

    def compute_pd(self, rates: Sequence[float], weights: np.ndarray) -> np.ndarray:
        """Compute the probability of detection at each false alarm rate.

        Args:
            rates: False alarms per scene.
            weights: Multiplicity of each scene, of shape (resamples, scenes).

        Returns:
            An array of shape (rates, resamples).
        """
        true_positives, false_alarms = self._count_at_true_positives(weights)
        scene_count = weights.sum(1, keepdims=True)
        detected_counts = [(true_positives * (false_alarms <= rate * scene_count)).sum(1) for rate in rates]
        return np.array(detected_counts) / (weights @ self.objects).clip(min=1)

    def find_threshold(self, false_alarms_per_scene: float, min_threshold: float) -> float:
        """Find the lowest score threshold that does not exceed a false alarm rate.

        Args:
            false_alarms_per_scene: Maximum false alarm rate.
            min_threshold: Lower bound of the result.
        """
        false_alarm_scores = [
            score for score, is_true_positive in zip(self.scores, self.is_hit, strict=True) if not is_true_positive
        ]
        excess_scores = false_alarm_scores[int(false_alarms_per_scene * len(self.objects)) :]
        # A threshold just above the first excess score also excludes its ties.
        return max(min_threshold, excess_scores[0] + 1e-6) if excess_scores else min_threshold

    def get_operating_point(self, threshold: float) -> tuple[float, float]:
        """Return Pd and false alarms per scene.

        Args:
            threshold: Minimum score of a counted prediction.
        """
        outcomes = [outcome for score, outcome in zip(self.scores, self.is_hit, strict=True) if score >= threshold]
        true_positive_count = sum(outcomes)
        return true_positive_count / sum(self.objects), (len(outcomes) - true_positive_count) / len(self.objects)

    def _count_at_true_positives(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight of each true positive, and the weighted count of false alarms ranked above it."""
        prediction_weights, is_true_positive = weights[:, np.array(self.scenes, int)], np.array(self.is_hit, bool)
        cumulative_false_alarms = (prediction_weights * ~is_true_positive).cumsum(1)
        return prediction_weights[:, is_true_positive], cumulative_false_alarms[:, is_true_positive]


@dataclass(frozen=True)
class MatchResults:
    """The outcome of every prediction and object, for confidence intervals and breakdowns.

    The field names are keys of test_details.json.

    Attributes:
        groups: Group id of each scene.
        boxes: Per-class box matches.
        masks: Per-class mask matches.
        objects: For each ground-truth object, its "label", "size_px", "range_share" (0 at the nadir, 1 at the edge)
            and "found_as" (the predicted label, or None if it was missed).
        false_alarms: Predicted label of each false alarm.
        threshold: Minimum score of the predictions in `objects`, `false_alarms` and the paper's metrics.
        near: Class-agnostic matches by center distance. None in studies written by release 0.2.
        overlapping: Class-agnostic matches by IoU. None in studies written by release 0.2.
    """

    groups: list[int]
    boxes: CocoMatches
    masks: CocoMatches
    objects: list[dict[str, Any]]
    false_alarms: list[str]
    threshold: float
    near: DetectionCurve | None = None
    overlapping: DetectionCurve | None = None

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> MatchResults:
        """Invert `dataclasses.asdict`.

        Args:
            values: Parsed contents of test_details.json.
        """
        matches: dict[str, Any] = {name: CocoMatches(**values[name]) for name in ("boxes", "masks")}
        matches |= {name: DetectionCurve(**values[name]) for name in ("near", "overlapping") if name in values}
        return cls(**values | matches)

    def compute_metrics(self, weights: np.ndarray, mask_prefix: str = "") -> dict[str, np.ndarray]:
        """Compute the class-agnostic metrics, the COCO metrics and the paper's metrics.

        Args:
            weights: Multiplicity of each scene, of shape (resamples, scenes).
            mask_prefix: Prefix of the names of mask metrics, such as `DERIVED_PREFIX`.

        Returns:
            Arrays of shape (resamples,), by MLflow metric name.
        """
        metrics: dict[str, np.ndarray] = {}
        if self.near and self.overlapping:
            metrics["pooled_ap50"] = self.overlapping.compute_average_precision(weights)
            pd_by_rate = zip(FALSE_ALARM_RATES, self.near.compute_pd(FALSE_ALARM_RATES, weights), strict=True)
            metrics |= {f"pd_{rate}": pd for rate, pd in pd_by_rate}
        for matches, coco_prefix, paper_prefix in (
            (self.boxes, "box_", "box_"),
            (self.masks, f"{mask_prefix}mask_", mask_prefix),
        ):
            coco_metrics = compute_average_precisions(matches, weights)
            paper_metrics = compute_paper_metrics(matches, self.threshold, weights)
            metrics |= {coco_prefix + name: value for name, value in coco_metrics.items()}
            metrics |= {paper_prefix + name: value for name, value in paper_metrics.items()}
        return metrics


@dataclass(frozen=True)
class DetectionMetrics:
    """A detector's metrics on one set of scenes. The field names are keys in checkpoints and scores.json.

    Attributes:
        metrics: Scalar metrics, by MLflow name.
        false_alarm_rates: False alarms per scene at which `pd` is sampled.
        pd: Probability of detection at each of `false_alarm_rates`.
        threshold: Score threshold of the metrics that depend on one.
        scenes: Number of evaluated scenes.
        objects: Number of ground-truth objects.
        precision_by_iou: Mask precision at each COCO IoU threshold. None in checkpoints of format 1.
        precision_by_recall: Box precision at IoU 0.5, classes pooled, at each percent of recall. None before format 5.
        ap_by_class: `box_ap50`, `box_ap` and the same for masks, for each class with objects. None before format 5.
    """

    metrics: dict[str, float]
    false_alarm_rates: list[float]
    pd: list[float]
    threshold: float
    scenes: int
    objects: int
    precision_by_iou: list[float] | None = None
    precision_by_recall: list[float] | None = None
    ap_by_class: dict[str, dict[str, float]] | None = None


def evaluate_detections(targets: list[Scene], predictions: list[Scene], threshold: float) -> DetectionMetrics:
    """Compute all detection metrics.

    Args:
        targets: Scenes with ground-truth instances.
        predictions: The same scenes, in the same order, with predicted instances.
        threshold: Minimum score for precision, recall and the operating point.
    """
    return evaluate_with_matches(targets, predictions, threshold)[0]


def evaluate_with_matches(
    targets: list[Scene], predictions: list[Scene], threshold: float
) -> tuple[DetectionMetrics, MatchResults]:
    """Compute all detection metrics, and also return the underlying matches.

    Args:
        targets: Scenes with ground-truth instances.
        predictions: The same scenes, in the same order, with predicted instances.
        threshold: Minimum score for precision, recall and the operating point.
    """
    matches = _match_scenes(targets, predictions, threshold)
    assert matches.near and matches.overlapping
    has_derived_masks = any(instance.mask_is_derived for scene in targets for instance in scene.instances)
    mask_prefix = DERIVED_PREFIX if has_derived_masks else ""
    unit_weights = np.ones((1, len(targets)))
    metrics = {name: float(values[0]) for name, values in matches.compute_metrics(unit_weights, mask_prefix).items()}
    metrics["pd_at_threshold"], metrics["false_alarms_at_threshold"] = matches.near.get_operating_point(threshold)
    rates = np.linspace(0, max(FALSE_ALARM_RATES), 201).tolist()
    pd = matches.near.compute_pd(rates, unit_weights)[:, 0].tolist()
    precisions = compute_precision_by_iou(matches.masks, threshold, unit_weights)[0].tolist()
    ap_by_class: dict[str, dict[str, float]] = {name: {} for name in list_class_names(targets)}
    for prefix, coco_matches in (("box", matches.boxes), (f"{mask_prefix}mask", matches.masks)):
        class_precisions = compute_class_average_precisions(coco_matches, unit_weights)[:, 0]
        for name, ap_by_iou in zip(list_class_names(targets + predictions), class_precisions, strict=True):
            if name in ap_by_class:
                ap_by_class[name] |= {f"{prefix}_ap50": float(ap_by_iou[0]), f"{prefix}_ap": float(ap_by_iou.mean())}
    curves = precisions, matches.overlapping.compute_precision_by_recall()
    result = DetectionMetrics(metrics, rates, pd, threshold, len(targets), count_objects(targets), *curves, ap_by_class)
    return result, matches


def matches_by_iou(predicted_box: Box, target_box: Box, image_size: Size) -> bool:
    """Return whether two boxes have an IoU of at least 0.5.

    Args:
        predicted_box: Box of a contact, in pixels.
        target_box: Ground-truth box, in pixels.
        image_size: Unused; part of the `MatchingRule` signature.
    """
    return compute_iou(predicted_box, target_box) >= 0.5


def matches_by_distance(predicted_box: Box, target_box: Box, image_size: Size) -> bool:
    """Return whether the box centers are within the target's longer side, as in the public Santos benchmark.

    Args:
        predicted_box: Box of a contact, in pixels.
        target_box: Ground-truth box, in pixels.
        image_size: Width and height in pixels, which set the minimum radius.
    """
    # With the image's longer side, the radius in a long waterfall would span the whole swath.
    radius = max(*get_box_size(target_box), MIN_MATCH_RADIUS_FRACTION * min(image_size))
    return math.dist(get_box_center(predicted_box), get_box_center(target_box)) <= radius


def match_detections(scene: Scene, contacts: list[Instance], rule: MatchingRule) -> list[tuple[Instance, int | None]]:
    """Match each contact, in order of descending score, to the nearest object that is eligible and still unmatched.

    The result depends on the order of neither the contacts nor the objects.

    Args:
        scene: Scene with ground-truth instances.
        contacts: Predicted instances in that scene.
        rule: Predicate on a predicted box, a ground-truth box and the image size. With `matches_by_iou`, the
            nearest object is the one with the highest IoU.

    Returns:
        Each contact with the index of its match in `scene.instances`, or None for a false alarm.
    """
    unmatched, pairs = dict(enumerate(scene.instances)), []
    for contact in sorted(contacts, key=lambda instance: (-instance.score, instance.box, instance.label)):
        candidates = [
            (_compute_match_cost(contact, target, rule), index)
            for index, target in unmatched.items()
            if rule(contact.box, target.box, scene.size)
        ]
        target_index = min(candidates)[1] if candidates else None
        if target_index is not None:
            del unmatched[target_index]
        pairs.append((contact, target_index))
    return pairs


def _compute_match_cost(contact: Instance, target: Instance, rule: MatchingRule) -> tuple[Any, ...]:
    """The trailing elements only break ties."""
    distance = 0 if rule is matches_by_iou else math.dist(get_box_center(contact.box), get_box_center(target.box))
    return distance, -compute_iou(contact.box, target.box), target.box, contact.label != target.label, target.label


def _match_scenes(targets: list[Scene], predictions: list[Scene], threshold: float) -> MatchResults:
    objects, false_alarms = [], []
    for scene, prediction in zip(targets, predictions, strict=True):
        contacts = [contact for contact in prediction.instances if contact.score >= threshold]
        pairs = match_detections(scene, contacts, matches_by_distance)
        predicted_labels = {target_index: contact.label for contact, target_index in pairs}
        false_alarms += [contact.label for contact, target_index in pairs if target_index is None]
        objects += [
            {
                "label": instance.label,
                "size_px": math.sqrt(get_box_area(instance.box)),
                "range_share": scene.get_range_fraction(instance),
                "found_as": predicted_labels.get(index),
            }
            for index, instance in enumerate(scene.instances)
        ]
    boxes, masks = (CocoMatches.from_scenes(targets, predictions, iou_type) for iou_type in ("bbox", "segm"))
    distance_curve = DetectionCurve.from_scenes(targets, predictions, matches_by_distance)
    iou_curve = DetectionCurve.from_scenes(targets, predictions, matches_by_iou)
    groups = [scene.group for scene in targets]
    return MatchResults(groups, boxes, masks, objects, false_alarms, threshold, distance_curve, iou_curve)
