"""Helpers shared by the label readers: validation of numbers, names and objects, and located error messages."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from syn2real.errors import InputError, format_error
from syn2real.files import MAX_TEXT_BYTES
from syn2real.structures.boxes import Box, Size, clip_box, get_box_area, get_box_size
from syn2real.structures.scenes import Instance, Scene

CLIP_TOLERANCE_PX = 0.5  # a box that exceeds the image by at most this much is clipped without a warning
MIN_BOX_SIDE_PX = 0.005  # stored boxes are rounded to 0.01 px
MAX_CLASS_NAME_LENGTH = 200
IGNORE_LABEL, BACKGROUND_LABELS = "__ignore__", ("_background_", "__background__")  # reserved by LabelMe and others
INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))


@contextmanager
def wrap_parse_errors(location: object) -> Iterator[None]:
    """Convert the exceptions that a malformed value raises into a one-line `InputError`.

    Args:
        location: The message's prefix: a file and, optionally, a line or entry in it.
    """
    try:
        yield
    except KeyError as error:
        raise InputError(f"{location}: {format_error(error)} is missing") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError, RecursionError) as error:
        raise InputError(f"{location}: {format_error(error)}") from None


def add_instance(scene: Scene, instance: Instance, location: str, warnings: list[str]) -> None:
    """Validate an instance, clip its box to the image, and append it to a scene.

    Args:
        scene: Receives the instance.
        instance: Skipped if its box has no area, or its label is reserved.
        location: The file and entry that define the instance, as a prefix for warnings.
        warnings: Receives a message if the instance is skipped, or clipped by more than `CLIP_TOLERANCE_PX`.

    Raises:
        ValueError: The box is not finite, or is entirely outside the image.
    """
    if not all(map(math.isfinite, instance.box)):
        raise ValueError("a coordinate is not a finite number")
    if instance.label in BACKGROUND_LABELS:
        warnings.append(f"{location}: skipped a region labelled {instance.label}")
        return
    if instance.label == IGNORE_LABEL or min(get_box_size(instance.box)) < MIN_BOX_SIDE_PX:
        kind = f"a region labelled {IGNORE_LABEL}" if instance.label == IGNORE_LABEL else "an object with no area"
        skip_label(scene, f"{location}: skipped {kind}", warnings)
        return
    box = clip_box(instance.box, scene.size)
    if not get_box_area(box):
        raise ValueError(f"the object is outside the {scene.size[0]} x {scene.size[1]} image")
    if sum(get_box_size(instance.box)) - sum(get_box_size(box)) > CLIP_TOLERANCE_PX:
        warnings.append(f"{location}: clipped a box to the image bounds")
    scene.instances.append(replace(instance, box=box))


def skip_label(scene: Scene, message: str, warnings: list[str]) -> None:
    """Record a label that cannot be an instance, so that the scene is not taken for empty seabed.

    Args:
        scene: Its `has_skipped_labels` is set.
        message: The location and the cause.
        warnings: Receives the message.
    """
    scene.has_skipped_labels = True
    warnings.append(message)


def check_image_size(scene: Scene, width: Any, height: Any) -> None:
    """Raise `ValueError` if the size declared in a label file differs from the image's.

    Args:
        scene: Supplies the actual size.
        width: The declared width, as a number or string. None and 0, which some tools write, are not checked.
        height: The declared height, treated in the same way.
    """
    width, height = (int(parse_number(str(side or "").strip() or 0)) for side in (width, height))
    declared_size: Size = width or scene.size[0], height or scene.size[1]
    if declared_size != scene.size:
        actual = f"{scene.size[0]} x {scene.size[1]}"
        raise ValueError(f"{scene.path.name} is {actual}, not {declared_size[0]} x {declared_size[1]} as declared")


def compute_bounding_box(coordinates: Sequence[float]) -> Box:
    """Return the smallest box that contains a set of points.

    Args:
        coordinates: Finite values [x0, y0, x1, y1, ...]. The points, such as a box's corners, may be in any order.
    """
    if not all(map(math.isfinite, coordinates)):
        raise ValueError("a coordinate is not a finite number")
    return min(coordinates[::2]), min(coordinates[1::2]), max(coordinates[::2]), max(coordinates[1::2])


def parse_number(value: Any) -> float:
    """Convert a value to a float, raising a `ValueError` that names it.

    Args:
        value: A number, or a string of one.
    """
    try:
        return float(value)
    except ValueError, TypeError:
        raise ValueError(f"expected a number, but found {value!r}") from None


def parse_xywh_box(values: Any) -> Box:
    """Convert a COCO-style box to corners.

    Args:
        values: A list of x, y, width and height, in pixels.
    """
    numbers = list(map(parse_number, values)) if isinstance(values, list) else []
    if len(numbers) != 4 or min(numbers[2:]) < 0:
        raise ValueError(f"bbox {values} is not x, y, width, height")
    x, y, width, height = numbers
    if max(numbers) < 1 and width and height:
        raise ValueError(f"bbox {values} must be in pixels, not fractions of the image")
    return x, y, x + width, y + height


def normalize_class_name(name: str) -> str:
    """Return the form in which class names are compared: NFC, with single spaces and no invisible characters.

    Args:
        name: Any string.
    """
    return unicodedata.normalize("NFC", " ".join(name.translate(INVISIBLE_CHARACTERS).split()))


def parse_class_name(value: Any) -> str:
    """Validate and normalize a class name.

    Args:
        value: A non-blank string or a number. Anything else raises `ValueError`.
    """
    if not isinstance(value, str | int | float) or not (name := normalize_class_name(str(value))):
        raise ValueError("a class has no name")
    if len(name) > MAX_CLASS_NAME_LENGTH:
        raise ValueError(f"a class name is over the limit of {MAX_CLASS_NAME_LENGTH} characters")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise ValueError(f"the class name {name!r} has a control character or a lone surrogate")
    return name


def get_indexed_class_name(class_index: float, class_names: dict[int, str]) -> str:
    """Return the name of a class index, raising `ValueError` if it is invalid.

    Args:
        class_index: As written in a label file.
        class_names: Class index -> name. If empty, each class is named by its index.
    """
    if not float(class_index).is_integer() or class_index < 0:
        raise ValueError(f"the class index must be a non-negative integer, not {class_index:g}")
    if class_names and class_index not in class_names:
        raise ValueError(f"class {class_index:g} is not among the {len(class_names)} classes in the names file")
    return class_names.get(int(class_index), str(int(class_index)))


def read_xml(path: Path) -> ElementTree.Element:
    """Parse an XML file, and return its root. Tags are in lower case, and have no namespace.

    Args:
        path: The file. Malformed XML raises `InputError`, as do entities that expand past expat's limit.
    """
    try:
        if (size := path.stat().st_size) > MAX_TEXT_BYTES:
            raise InputError(f"{path}: its {size:,} bytes are over the limit of {MAX_TEXT_BYTES:,}")
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError, OSError) as error:
        raise InputError(f"{path}: not valid XML: {format_error(error)}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root
