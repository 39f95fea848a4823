"""Reads and formats YOLO labels: one text file per image, with one box or polygon per line."""

import math
import re
from pathlib import Path

from syn2real.datasets.formats.class_names import ClassNames
from syn2real.datasets.formats.parsing import (
    add_instance,
    compute_bounding_box,
    get_indexed_class_name,
    parse_number,
    wrap_parse_errors,
)
from syn2real.datasets.formats.yolo_columns import Row, find_box_row_lengths
from syn2real.files import read_text
from syn2real.structures.boxes import Box, Size, get_box_center, get_box_size
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene

HEADER_PATTERN = re.compile(r"(class|label)\w*\W+(x_?c\w*|c\w*x|x)\W+(y_?c\w*|c\w*y|y)\W+w(idth)?\W+h(eight)?", re.I)


def find_in_labels_directory(image_path: Path) -> Path | None:
    """Return an image's label file under labels/, or None. This supports a source that is only the images/ directory.

    Args:
        image_path: Its last `images` component is replaced with `labels`, and its suffix with .txt.
    """
    parts = list(image_path.absolute().with_suffix(".txt").parts)
    if "images" not in parts:
        return None
    parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts) if Path(*parts).is_file() else None


class YoloReader:
    """Reads the YOLO files of one source, whose rows together determine what their columns mean.

    Args:
        paths: The label files.
        class_names: The source's class names and keypoint layout.
    """

    def __init__(self, paths: list[Path], class_names: ClassNames) -> None:
        self._class_names = class_names.by_index
        self._rows_by_path = {path: _read_rows(path) for path in paths}
        all_rows = (row for rows in self._rows_by_path.values() for row in rows)
        self._box_row_lengths = find_box_row_lengths(all_rows, class_names.keypoint_value_count)

    def read_labels(self, path: Path, scene: Scene, warnings: list[str]) -> None:
        """Add the boxes and polygons of one file to a scene.

        Args:
            path: One of `paths`, with coordinates as fractions of the image size.
            scene: Receives the instances.
            warnings: Receives a message for each skipped or clipped object.
        """
        for row in self._rows_by_path[path]:
            with wrap_parse_errors(row.location):
                fractions = row.values[:4] if len(row.values) in self._box_row_lengths else row.values
                label = get_indexed_class_name(row.class_index, self._class_names)
                add_instance(scene, _create_instance(label, fractions, scene.size), row.location, warnings)


def has_given_mask(instance: Instance) -> bool:
    """Return whether an instance is written as its mask. YOLO cannot mark a mask as derived, so those are omitted.

    Args:
        instance: Any instance.
    """
    return instance.mask is not None and not instance.mask_is_derived


def format_yolo_labels(scene: Scene, classes: list[str], as_polygons: bool) -> str:
    """Return the contents of a scene's label file.

    Args:
        scene: Supplies the instances.
        classes: The class names, in index order.
        as_polygons: Write every row as a polygon, since Ultralytics drops a file that has both kinds of row.
    """
    lines = []
    for instance in scene.instances:
        coordinates = [*get_box_center(instance.box), *get_box_size(instance.box)]
        if as_polygons:
            polygon = instance.mask.to_polygon(scene.size) if instance.mask and has_given_mask(instance) else []
            coordinates = polygon or _to_box_polygon(instance.box)
        fractions = (f"{value / scene.size[index % 2]:.9g}" for index, value in enumerate(coordinates))
        lines.append(f"{classes.index(instance.label)} {' '.join(fractions)}\n")
    return "".join(lines)


def _to_box_polygon(box: Box) -> list[float]:
    """The first vertex is repeated, which distinguishes a box from a rectangular mask when it is read back."""
    x0, y0, x1, y1 = box
    return [x0, y0, x0, y0, x1, y0, x1, y1, x0, y1]


def _read_rows(path: Path) -> list[Row]:
    rows = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.partition("#")[0].replace("\ufeff", "").strip(" \t\xa0\x1a,;")
        if line and not HEADER_PATTERN.fullmatch(line):
            with wrap_parse_errors(location := f"{path}, line {line_number}"):
                class_index, *values = map(parse_number, _split_fields(line))
                rows.append(Row(location, class_index, values))
    return rows


def _split_fields(line: str) -> list[str]:
    """The separator after the class index is the row's. If it is not a comma, commas are decimal marks."""
    if re.match(r"[^\s;,]+\s*,", line):
        return line.split(",")
    return (line if "." in line else line.replace(",", ".")).replace(";", " ").split() or [line]


def _create_instance(label: str, fractions: list[float], size: Size) -> Instance:
    if len(fractions) != 4 and (len(fractions) < 6 or len(fractions) % 2):
        raise ValueError(f"expected a class and then 4 numbers or a polygon, but found {len(fractions)} numbers")
    if not all(math.isfinite(value) and -0.1 <= value <= 1.1 for value in fractions):
        raise ValueError("coordinates must be fractions of the image from 0 to 1, not pixels")
    coordinates = [value * size[index % 2] for index, value in enumerate(fractions)]
    if len(fractions) > 4:
        box = compute_bounding_box(coordinates)
        mask = None if coordinates == _to_box_polygon(box) else Mask.from_polygons([coordinates], size)
        return Instance(_snap_to_pixel_grid(box), label, mask)
    x, y, width, height = coordinates
    if min(width, height) < 0:
        raise ValueError("a box's width and height cannot be negative")
    return Instance(_snap_to_pixel_grid((x - width / 2, y - height / 2, x + width / 2, y + height / 2)), label)


def _snap_to_pixel_grid(box: Box) -> Box:
    """Round edges within 1e-4 px of an integer, so that a fraction's rounding error does not add a row of pixels."""
    x0, y0, x1, y1 = (float(round(edge)) if abs(edge - round(edge)) < 1e-4 else edge for edge in box)
    return x0, y0, x1, y1
