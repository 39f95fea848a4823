"""Reads "CVAT for images 1.1": one XML file that lists every image with its shapes."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from syn2real.datasets.formats.pairing import ImageLocator
from syn2real.datasets.formats.parsing import (
    check_image_size,
    compute_bounding_box,
    parse_class_name,
    parse_number,
    skip_label,
    wrap_parse_errors,
)
from syn2real.datasets.formats.shapes import (
    Shape,
    add_shapes,
    create_ellipse_polygon,
    create_polygon_instance,
    rotate_box,
)
from syn2real.datasets.formats.split_names import parse_split_name
from syn2real.datasets.images import read_image_size
from syn2real.errors import InputError
from syn2real.structures.boxes import Size
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene, SceneCollection

AREA_SHAPE_TAGS = ("box", "polygon", "ellipse", "mask")


def is_cvat(root: Element) -> bool:
    """Return whether an XML document is one of CVAT's own formats.

    Args:
        root: From `read_xml`.
    """
    return root.tag == "annotations" and any(child.tag in ("image", "track") for child in root)


def read_cvat(path: Path, root: Element, locator: ImageLocator) -> SceneCollection:
    """Convert a CVAT document to a dataset. Shapes with the same label and `group_id` form one object.

    Args:
        path: The XML file, which errors name.
        root: Its root element.
        locator: Finds the images that it lists.
    """
    if root.find("track") is not None:
        raise InputError(f"{path}: has video tracks; export the task as CVAT for images")
    with wrap_parse_errors(path):
        names = [element.text for element in root.findall("meta//label/name")]
        dataset = SceneCollection(list(dict.fromkeys(map(parse_class_name, names))), [])
    for image_number, image in enumerate(root.findall("image"), 1):
        with wrap_parse_errors(f"{path}, image {image_number}"):
            image_path = locator.find_image(path, image.attrib["name"], image.get("subset"))
            scene = Scene(
                image_path, read_image_size(image_path), named_split=parse_split_name(image.get("subset", ""))
            )
            check_image_size(scene, image.get("width"), image.get("height"))
        shapes = []
        for shape_number, element in enumerate(image, 1):
            with wrap_parse_errors(location := f"{path}, image {image_number}, shape {shape_number}"):
                if element.tag in AREA_SHAPE_TAGS:
                    group = None if element.get("group_id", "0") == "0" else element.get("group_id")
                    shapes.append(Shape(_parse_shape(element, scene.size), location, group))
                else:
                    skip_label(scene, f"{location}: skipped a {element.tag}, which has no area", dataset.warnings)
        add_shapes(scene, shapes, dataset.warnings)
        dataset.scenes.append(scene)
    return dataset


def _parse_shape(element: Element, size: Size) -> Instance:
    def read_numbers(*names: str) -> list[float]:
        return [parse_number(element.attrib[name]) for name in names]

    label, degrees = parse_class_name(element.attrib["label"]), parse_number(element.get("rotation", 0))
    if element.tag == "box":
        return Instance(rotate_box(compute_bounding_box(read_numbers("xtl", "ytl", "xbr", "ybr")), degrees), label)
    if element.tag == "ellipse":
        x, y, radius_x, radius_y = read_numbers("cx", "cy", "rx", "ry")
        return create_polygon_instance(label, create_ellipse_polygon((x, y), radius_x, radius_y, degrees), size)
    if element.tag == "polygon":
        points = [point.split(",") for point in element.attrib["points"].split(";")]
        return create_polygon_instance(label, [parse_number(value) for x, y in points for value in (x, y)], size)
    left, top, width, height = map(int, read_numbers("left", "top", "width", "height"))
    run_lengths = [int(parse_number(count)) for count in element.attrib["rle"].split(",")]  # by rows, zeros first
    if sum(run_lengths) != width * height or min(run_lengths) < 0 or width > size[0] + 1 or height > size[1] + 1:
        raise ValueError(f"the mask's run lengths do not fit its {width} x {height} box, or the box is too large")
    mask = Mask.from_pixels(np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(-1, width), left, top)
    return Instance(mask.extent if mask else (left, top, left, top), label, mask)
