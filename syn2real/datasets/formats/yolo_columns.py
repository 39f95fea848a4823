"""Decides whether the long rows of YOLO labels are polygons, or boxes followed by other columns.

One row cannot show this: six numbers may be a triangle, a box with a confidence and a track id, or a box with a
keypoint. So all rows of one length in a source are judged together.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from syn2real.errors import InputError

MIN_BOX_ROW_FRACTION = 0.9  # a few keypoints may lie outside their boxes
KEYPOINT_MARGIN = 0.1  # around a box, as a fraction of its size
EDGE_TOLERANCE = 0.02  # by which a box may exceed the image


class Row(NamedTuple):
    """One line of a YOLO file.

    Attributes:
        location: Its file and line number.
        class_index: The first number.
        values: The other numbers.
    """

    location: str
    class_index: float
    values: list[float]


def find_box_row_lengths(rows: Iterable[Row], keypoint_value_count: int) -> set[int]:
    """Return the lengths of `values` at which a row is a box. Rows of any other length are polygons.

    Args:
        rows: Every row of a source.
        keypoint_value_count: The numbers that the dataset file declares after each box, or 0.

    Raises:
        InputError: The rows of some length fit both readings.
    """
    box_lengths, polygon_lengths, rows_by_length = {4, 4 + keypoint_value_count}, set(), defaultdict(list)
    for row in rows:
        if len(row.values) > 4 and len(row.values) not in box_lengths:
            rows_by_length[len(row.values)].append(row)
    for length, equal_rows in rows_by_length.items():
        if np.mean([_fits_box(row.values) for row in equal_rows]) < MIN_BOX_ROW_FRACTION:
            polygon_lengths.add(length)
        elif length % 2 or any(max(row.values[4:]) >= 2 for row in equal_rows):
            box_lengths.add(length)
        elif all(_is_clearly_polygon(row.values) for row in equal_rows):
            polygon_lengths.add(length)
    undecided_lengths = sorted(rows_by_length.keys() - box_lengths - polygon_lengths)
    for length in undecided_lengths:
        has_ids = length == 6 and all(row.values[5].is_integer() for row in rows_by_length[length])
        # The number of keypoints is constant, so rows of several lengths are polygons.
        if has_ids or len(undecided_lengths) + len(polygon_lengths) == 1:
            raise InputError(
                f"{rows_by_length[length][0].location}: its {length} numbers could be a polygon, or a box with a "
                "confidence and an id, or with keypoints; keep only the box's 4 numbers, set kpt_shape in data.yaml, "
                "or end the polygon with its first vertex"
            )
    return box_lengths


def _fits_box(values: Sequence[float]) -> bool:
    x, y, width, height, *extra = values
    if not all(0 < size / 2 <= min(center, 1 - center) + EDGE_TOLERANCE for center, size in ((x, width), (y, height))):
        return False
    if len(extra) <= 2 and 0 <= extra[0] <= 1 and all(value.is_integer() for value in extra[1:]):
        return True  # a confidence, and perhaps a track id
    # Read as a polygon, a box's size becomes a distant vertex, so the box is the more compact reading.
    if len(extra) % 2 == 0 and max(extra) <= 1 and width * height <= np.ptp(values[::2]) * np.ptp(values[1::2]):
        return True

    def is_keypoint(point_x: float, point_y: float, visibility: float = 2) -> bool:
        is_in_box = max(abs(point_x - x) / width, abs(point_y - y) / height) <= 0.5 + KEYPOINT_MARGIN
        return visibility in (0, 1, 2) and (is_in_box or visibility == 0 or point_x == point_y == 0)

    return any(
        len(extra) % step == 0
        and all(is_keypoint(*extra[start : start + step]) for start in range(0, len(extra), step))
        for step in (2, 3)
    )


def _is_clearly_polygon(values: Sequence[float]) -> bool:
    """A box with keypoints is closed, rectilinear or convex only by coincidence. Every triangle is convex."""
    points = np.reshape(values, (-1, 2))
    edges = np.roll(points, -1, axis=0) - points
    turns = edges[:, 0] * np.roll(edges[:, 1], -1) - edges[:, 1] * np.roll(edges[:, 0], -1)
    is_convex = (turns >= 0).all() or (turns <= 0).all()
    return len(points) > 3 and bool(not edges[-1].any() or (edges == 0).any(axis=1).all() or is_convex)
