"""Converts the shapes of drawing tools to boxes and masks, and merges the shapes of one object."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from syn2real.datasets.formats.parsing import add_instance, compute_bounding_box, wrap_parse_errors
from syn2real.structures.boxes import Box, Point, Size, get_box_center, to_pixel_window
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene

ELLIPSE_VERTEX_COUNT = 64


@dataclass(frozen=True)
class Shape:
    """One drawn shape. Shapes with the same label and `group` form one object.

    Attributes:
        instance: Its class, its box and, unless it is a rectangle, its mask.
        location: The file and entry that define it, for messages.
        group: None if the shape is an object by itself.
    """

    instance: Instance
    location: str
    group: Hashable | None = None


def add_shapes(scene: Scene, shapes: list[Shape], warnings: list[str]) -> None:
    """Add one instance to a scene for each group of shapes.

    Args:
        scene: Receives the instances.
        shapes: In the order of the file.
        warnings: Receives a message for each skipped or clipped object.
    """
    shapes_by_object: dict[Hashable, list[Shape]] = defaultdict(list)
    for shape in shapes:
        shapes_by_object[shape.location if shape.group is None else (shape.instance.label, shape.group)].append(shape)
    for parts in shapes_by_object.values():
        with wrap_parse_errors(parts[0].location):
            instance = _merge_instances([part.instance for part in parts], scene.size)
            add_instance(scene, instance, parts[0].location, warnings)


def create_polygon_instance(label: str, polygon: list[float], size: Size) -> Instance:
    """Return an instance with a polygon's extent and mask.

    Args:
        label: The class name.
        polygon: [x0, y0, x1, y1, ...] in pixels.
        size: The image's width and height.
    """
    return Instance(compute_bounding_box(polygon), label, Mask.from_polygons([polygon], size))


def create_ellipse_polygon(center: Point, radius_x: float, radius_y: float, degrees: float = 0) -> list[float]:
    """Approximate an ellipse by a polygon.

    Args:
        center: In pixels.
        radius_x: The horizontal semi-axis, before rotation.
        radius_y: The vertical semi-axis, before rotation.
        degrees: The clockwise rotation.
    """
    angles = (2 * math.pi * index / ELLIPSE_VERTEX_COUNT for index in range(ELLIPSE_VERTEX_COUNT))
    return _rotate_offsets([(radius_x * math.cos(a), radius_y * math.sin(a)) for a in angles], center, degrees)


def rotate_box(box: Box, degrees: float) -> Box:
    """Return the upright box that contains a box rotated about its center.

    Args:
        box: Before rotation, as CVAT and roLabelImg store it.
        degrees: The rotation.
    """
    if not degrees:
        return box
    x, y = get_box_center(box)
    offsets = [(corner_x - x, corner_y - y) for corner_x in box[::2] for corner_y in box[1::2]]
    return compute_bounding_box([round(value, 6) for value in _rotate_offsets(offsets, (x, y), degrees)])


def _rotate_offsets(offsets: Sequence[Point], center: Point, degrees: float) -> list[float]:
    if not math.isfinite(degrees):
        raise ValueError("the rotation is not a finite number")
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return [
        value for x, y in offsets for value in (center[0] + x * cosine - y * sine, center[1] + x * sine + y * cosine)
    ]


def _merge_instances(parts: list[Instance], size: Size) -> Instance:
    if len(parts) == 1:
        return parts[0]
    box = compute_bounding_box([coordinate for part in parts for coordinate in part.box])
    window = to_pixel_window(box, size)
    pixels = np.zeros((window[3] - window[1], window[2] - window[0]), bool)
    for part in parts:
        x0, y0, x1, y1 = part.box
        if mask := part.mask or Mask.from_polygons([[x0, y0, x1, y0, x1, y1, x0, y1]], size):
            pixels |= mask.to_array(window)
    return Instance(box, parts[0].label, Mask.from_pixels(pixels, *window[:2]))
