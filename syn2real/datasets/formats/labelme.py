"""Reads LabelMe labels: one JSON file per image, with rectangles, polygons, circles and masks."""

import base64
import io
import math
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from syn2real.datasets.formats.parsing import (
    check_image_size,
    compute_bounding_box,
    parse_class_name,
    parse_number,
    skip_label,
    wrap_parse_errors,
)
from syn2real.datasets.formats.shapes import Shape, add_shapes, create_ellipse_polygon, create_polygon_instance
from syn2real.files import hash_value, read_json
from syn2real.structures.boxes import Size
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene

ZERO_AREA_SHAPE_TYPES = ("point", "points", "line", "linestrip")


def is_labelme(document: Any) -> bool:
    """Return whether a document has LabelMe's `shapes` key.

    Args:
        document: Any parsed JSON value.
    """
    return isinstance(document, dict) and "shapes" in document


def read_labelme(path: Path, scene: Scene, warnings: list[str]) -> None:
    """Add the objects of a LabelMe file to a scene. Shapes with the same label and `group_id` form one object.

    Args:
        path: The JSON file.
        scene: Receives the instances. An object that is a single rectangle has no mask.
        warnings: Receives a message for each skipped or clipped shape.
    """
    document, shapes = read_json(path), []
    with wrap_parse_errors(path):
        check_image_size(scene, document.get("imageWidth"), document.get("imageHeight"))
        for shape_number, entry in enumerate(document["shapes"], 1):
            with wrap_parse_errors(location := f"{path}, shape {shape_number}"):
                shape_type, group_id = entry.get("shape_type") or "polygon", entry.get("group_id")
                if shape_type in ZERO_AREA_SHAPE_TYPES:
                    skip_label(scene, f"{location}: skipped a {shape_type}, which has no area", warnings)
                else:
                    group = None if group_id in (None, "") else str(group_id)
                    shapes.append(Shape(_parse_shape(shape_type, entry, scene.size), location, group))
    add_shapes(scene, shapes, warnings)


def extract_embedded_image(path: Path) -> Path | None:
    """Save a LabelMe file's `imageData` to a file that lasts until the process exits, or return None if it has none.

    Args:
        path: The JSON file, whose stem the image takes.
    """
    if not (encoded := read_json(path).get("imageData")):
        return None
    with wrap_parse_errors(f"{path}, imageData"):
        image_format = (_open_embedded_image(encoded).format or "png").lower().replace("mpo", "jpeg")
    directory = Path(_get_temporary_directory().name, hash_value(str(path.absolute().parent))[:8])
    directory.mkdir(exist_ok=True)
    (image_path := directory / f"{path.stem}.{image_format}").write_bytes(base64.b64decode(encoded))
    return image_path


@cache
def _get_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="syn2real-embedded-")


def _open_embedded_image(encoded: str) -> Image.Image:
    try:
        return Image.open(io.BytesIO(base64.b64decode(encoded)))
    except OSError, ValueError, Image.DecompressionBombError:
        raise ValueError("not a base64-encoded image") from None


def _parse_shape(shape_type: str, entry: dict[str, Any], size: Size) -> Instance:
    label, points = parse_class_name(entry["label"]), entry["points"]
    coordinates = [parse_number(coordinate) for x, y in points for coordinate in (x, y)]
    if shape_type == "rectangle" and len(points) in (2, 4):
        return Instance(compute_bounding_box(coordinates), label)
    if shape_type == "circle" and len(points) == 2:
        x, y, radius = *coordinates[:2], math.dist(coordinates[:2], coordinates[2:])
        return create_polygon_instance(label, create_ellipse_polygon((x, y), radius, radius), size)
    if shape_type in ("polygon", "oriented_rectangle", "rotation", "quadrilateral") and len(points) >= 3:
        return create_polygon_instance(label, coordinates, size)
    if shape_type == "mask" and len(points) == 2:  # the points are the first and last pixels of the embedded mask
        image, (left, top, _, _) = _open_embedded_image(entry["mask"]), compute_bounding_box(coordinates)
        if image.width > size[0] + 1 or image.height > size[1] + 1:
            raise ValueError(f"the {image.width} x {image.height} mask is larger than the image")
        try:
            mask = Mask.from_pixels(np.asarray(image.convert("L")), int(left), int(top))
        except OSError:
            raise ValueError("the embedded mask is corrupt") from None
        return Instance(mask.extent if mask else (left, top, left, top), label, mask)
    raise ValueError(
        f"cannot read a {shape_type} of {len(points)} points; "
        "expected a rectangle, a circle, a mask or a polygon of 3 or more points"
    )
