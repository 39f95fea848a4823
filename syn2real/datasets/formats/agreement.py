"""Compares two sets of labels for one image, allowing for the rounding of a conversion between formats."""

import re
from collections.abc import Callable

import numpy as np

from syn2real.structures.scenes import Instance

MIN_AGREEMENT_IOU = 0.7
ROUNDING_PX = 1.5  # boxes whose edges are all this close agree at any IoU
UNNAMED_CLASS_PATTERN = re.compile(r"\d+|object|#[0-9a-f]{6}")  # the names given to classes with no names file

# Maps a box and an array [N, 4] of other boxes to whether each is the same object.
BoxMatcher = Callable[[np.ndarray, np.ndarray], np.ndarray]


def match_closely(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A `BoxMatcher` for two conversions of one drawing.

    Args:
        box: [4].
        others: [N, 4].
    """
    intersections = _compute_intersections(box, others)
    unions = np.prod(box[2:] - box[:2]) + np.prod(others[:, 2:] - others[:, :2], axis=1) - intersections
    return (intersections >= MIN_AGREEMENT_IOU * unions) | (np.abs(others - box).max(axis=1) <= ROUNDING_PX)


def match_by_overlap(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A `BoxMatcher` for two independent drawings.

    Args:
        box: [4].
        others: [N, 4].
    """
    return _compute_intersections(box, others) > 0


def find_unmatched(
    instances: list[Instance], others: list[Instance], matcher: BoxMatcher, compare_classes: bool = True
) -> list[Instance]:
    """Return the instances that have no counterpart.

    Args:
        instances: The labels to look for.
        others: The labels to look in.
        matcher: Decides whether two boxes are the same object.
        compare_classes: Require equal classes too, unless only one of the two has a real name.
    """
    boxes = np.array([other.box for other in others], float).reshape(-1, 4)
    return [
        instance
        for instance in instances
        if not any(
            not compare_classes or _may_be_same_class(instance.label, others[index].label)
            for index in np.flatnonzero(matcher(np.array(instance.box, float), boxes))
        )
    ]


def labels_agree(first: list[Instance], second: list[Instance]) -> bool:
    """Return whether two files describe the same objects.

    Args:
        first: The instances of one file.
        second: Those of the other.
    """
    return not (find_unmatched(first, second, match_closely) or find_unmatched(second, first, match_closely))


def remove_repeated_instances(instances: list[Instance]) -> list[Instance]:
    """Return the instances without exact repeats.

    Args:
        instances: The labels of one image, whose order is kept.
    """
    return list(
        {
            (
                instance.label,
                instance.box,
                instance.mask and (instance.mask.extent, instance.mask.values.tobytes()),
            ): instance
            for instance in instances
        }.values()
    )


def _compute_intersections(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.prod((np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(min=0), axis=1)


def _may_be_same_class(first: str, second: str) -> bool:
    is_unnamed = [bool(UNNAMED_CLASS_PATTERN.fullmatch(name)) for name in (first, second)]
    return first == second or (any(is_unnamed) and not (first.isdecimal() and second.isdecimal()))
