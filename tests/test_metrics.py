import json
from pathlib import Path

import numpy as np
import pytest
from helpers import create_instance, create_scenes
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from syn2real.metrics.coco import compute_aupc
from syn2real.metrics.detection import DetectionCurve, evaluate_detections, matches_by_distance, matches_by_iou


def test_detection_curve_matches_hand_computed_values():
    targets = create_scenes([create_instance(0), create_instance(50)], [create_instance(0), create_instance(50)])
    # By score: true positive, false alarm, match by distance but not by IoU, duplicate of the first, true positive.
    predictions = create_scenes(
        [create_instance(0, 0, 0.9), create_instance(58, 0, 0.7), create_instance(1, 0, 0.6)],
        [create_instance(150, 0, 0.8), create_instance(50, 0, 0.5)],
    )
    iou_curve = DetectionCurve.from_scenes(targets, predictions, matches_by_iou)
    assert iou_curve.compute_average_precision(np.ones((1, 2))) == pytest.approx((1 + 2 / 5) / 4)
    curve = DetectionCurve.from_scenes(targets, predictions, matches_by_distance)
    assert curve.compute_pd((0, 0.5, 1), np.ones((1, 2)))[:, 0].tolist() == [0.25, 0.5, 0.75]
    assert curve.get_operating_point(curve.find_threshold(0.5, min_threshold=0.05)) == (0.5, 0.5)
    assert curve.find_threshold(1, min_threshold=0.05) == 0.05


@given(st.lists(st.tuples(st.integers(0, 190), st.sampled_from([0.1, 0.5, 0.9, 1.0]))), st.floats(0, 4))
def test_threshold_respects_false_alarm_rate_with_tied_scores(contacts, rate):
    curve = DetectionCurve.from_scenes(
        create_scenes([create_instance(0)], []),
        create_scenes([create_instance(x, 0, score) for x, score in contacts], []),
        matches_by_distance,
    )
    assert curve.get_operating_point(curve.find_threshold(rate, min_threshold=0))[1] <= rate


def test_metrics_are_zero_without_predictions():
    assert set(evaluate_detections(create_scenes([create_instance(0)]), create_scenes([]), 0.5).metrics.values()) == {0}


def test_metrics_count_false_alarms_in_empty_scenes():
    metrics = evaluate_detections(
        create_scenes([create_instance(0)], []),
        create_scenes([create_instance(0, 0, 0.5)], [create_instance(0, 0, 0.9)]),
        0.5,
    ).metrics
    assert [metrics[name] for name in ("mask_ap50", "box_ap50", "pooled_ap50")] == pytest.approx([0.5] * 3)


def test_mask_metrics_are_prefixed_for_derived_masks():
    metrics = evaluate_detections(
        create_scenes([create_instance(0, mask_is_derived=True)]), create_scenes([create_instance(0)]), 0.5
    ).metrics
    assert metrics["derived_mask_ap"] == pytest.approx(1)
    assert not any(name.startswith(("mask", "precision", "recall", "aupc")) for name in metrics)


@pytest.mark.parametrize(("name", "iou_type"), [("box", "bbox"), ("mask", "segm")])
def test_coco_metrics_equal_pycocotools_on_full_size_masks(name, iou_type):
    rng = np.random.default_rng(0)
    targets = create_scenes(
        *[[create_instance(30 * i, 9, label="ab"[rng.integers(2)]) for i in range(rng.integers(5))] for _ in range(12)]
    )
    predictions = create_scenes(
        *[
            [
                create_instance(30 * i + rng.integers(3), 9 + rng.integers(3), rng.random(), "ab"[rng.integers(2)])
                for i in range(5)
            ]
            for _ in targets
        ]
    )

    def iterate_annotations(all_scenes):
        for image_id, scene in enumerate(all_scenes):
            for instance in scene.instances:
                x, y = map(int, instance.box[:2])
                pixels = np.zeros((100, 200), np.uint8, order="F")
                pixels[y : y + 10, x : x + 10] = np.tri(10)
                rle = coco_mask.encode(pixels)
                geometry = {
                    "bbox": [x, y, 10, 10],
                    "segmentation": rle | {"counts": rle["counts"].decode()},
                    "area": 55,
                }
                yield {
                    "image_id": image_id,
                    "category_id": ord(instance.label),
                    "score": instance.score,
                    "iscrowd": 0,
                    **geometry,
                }

    document = {
        "images": [{"id": index, "width": 200, "height": 100} for index in range(12)],
        "categories": [{"id": ord(label)} for label in "ab"],
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(iterate_annotations(targets), 1)],
    }
    Path("labels.json").write_text(json.dumps(document))
    labels = COCO("labels.json")
    reference = COCOeval(labels, labels.loadRes(list(iterate_annotations(predictions))), iou_type)
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    metrics = evaluate_detections(targets, predictions, 0.5).metrics
    assert 0 < reference.stats[0] < reference.stats[1] < 1
    assert [metrics[f"{name}_{suffix}"] for suffix in ("ap", "ap50", "ap75")] == pytest.approx(reference.stats[:3])


def test_coco_metrics_support_over_100_objects_per_scene():
    dense_scenes = create_scenes([create_instance(x, y) for x in range(0, 190, 12) for y in range(0, 90, 12)])
    assert len(dense_scenes[0].instances) > 100
    assert evaluate_detections(dense_scenes, dense_scenes, 0.5).metrics["mask_ap"] == pytest.approx(1)


def test_paper_precision_ignores_misses_and_scores_below_threshold():
    targets = create_scenes(
        [create_instance(0), create_instance(50), create_instance(100), create_instance(150), create_instance(150, 50)]
    )
    # Exact match; 1 px offset (mask IoU 45/65, box IoU 90/110); wrong class; score below the threshold.
    predictions = create_scenes(
        [
            create_instance(0, 0, 0.9),
            create_instance(51, 0, 0.8),
            create_instance(100, 0, 0.7, "b"),
            create_instance(150, 0, 0.2),
        ]
    )
    metrics = evaluate_detections(targets, predictions, 0.5).metrics
    names = ("precision_50", "precision_75", "box_precision_75", "precision_50_95", "recall_50")
    assert [metrics[name] for name in names] == pytest.approx([2 / 3, 1 / 3, 2 / 3, 14 / 30, 2 / 5])


@pytest.mark.parametrize(
    ("precisions", "expected"),
    [
        ((0.682, 0.417, 0), 0.168),
        ((0.434, 0.212, 0), 0.096),
        ((0.727, 0.633, 0), 0.217),
        ((0.808, 0.722, 0.167), 0.257),
        ((0.818, 0.622, 0), 0.226),
        ((0.759, 0.667, 0), 0.228),
        ((0.833, 0.737, 0.167), 0.264),
    ],
)
def test_aupc_reproduces_paper_table(precisions, expected):
    assert compute_aupc(precisions) == pytest.approx(expected, abs=0.001)
