"""Reads Pascal VOC labels: one XML file of boxes per image."""

import math
from pathlib import Path
from xml.etree.ElementTree import Element

from syn2real.datasets.formats.parsing import (
    add_instance,
    check_image_size,
    compute_bounding_box,
    parse_class_name,
    parse_number,
    parse_xywh_box,
    read_xml,
    wrap_parse_errors,
)
from syn2real.datasets.formats.shapes import create_polygon_instance, rotate_box
from syn2real.structures.boxes import Box, Size
from syn2real.structures.scenes import Instance, Scene


def is_voc(root: Element) -> bool:
    """Return whether an XML document is VOC's `annotation`.

    Args:
        root: From `read_xml`.
    """
    return root.tag == "annotation"


def read_voc(path: Path, scene: Scene, warnings: list[str]) -> None:
    """Add the objects of a VOC file to a scene.

    Args:
        path: A file that `is_voc` accepts.
        scene: Receives the instances. Only an object with a polygon and no box has a mask.
        warnings: Receives a message for each skipped or clipped box.
    """
    root = read_xml(path)
    with wrap_parse_errors(path):
        check_image_size(scene, root.findtext("size/width"), root.findtext("size/height"))
        if root.find(".//object") is None and root.find(".//bndbox") is not None:
            raise ValueError("a bndbox is not inside an object")
    for object_number, element in enumerate(root.iter("object"), 1):
        with wrap_parse_errors(location := f"{path}, object {object_number}"):
            if element.findtext("deleted", "").strip() != "1":
                for instance in _parse_object(element, scene.size):
                    add_instance(scene, instance, location, warnings)


def _parse_object(element: Element, size: Size) -> list[Instance]:
    label = parse_class_name(element.findtext("name"))
    attributes = {child.findtext("name", "").strip(): child.findtext("value") for child in element.iter("attribute")}
    degrees = parse_number(attributes.get("rotation") or 0)  # written by CVAT
    boxes = [rotate_box(_parse_box(child), degrees) for child in element.findall("bndbox")]
    for child in [] if boxes else element.findall("robndbox"):  # written by roLabelImg
        x, y, width, height, radians = _read_numbers(child, "cx", "cy", "w", "h", "angle")
        boxes.append(rotate_box(parse_xywh_box([x - width / 2, y - height / 2, width, height]), math.degrees(radians)))
    if boxes:
        return [Instance(box, label) for box in boxes]
    if points := element.findall("polygon/pt"):
        return [create_polygon_instance(label, [v for point in points for v in _read_numbers(point, "x", "y")], size)]
    raise KeyError("bndbox")


def _parse_box(element: Element) -> Box:
    if element.find("x") is not None:
        size_tags = ("w", "h") if element.find("w") is not None else ("width", "height")
        return parse_xywh_box(_read_numbers(element, "x", "y", *size_tags))
    # Coordinates are read as 0-based, as current tools write them. The 2007 challenge was 1-based.
    return compute_bounding_box(_read_numbers(element, "xmin", "ymin", "xmax", "ymax"))


def _read_numbers(element: Element, *tags: str) -> list[float]:
    for tag in tags:
        if element.find(tag) is None:
            raise KeyError(f"{element.tag}/{tag}")
    return [parse_number(element.findtext(tag)) for tag in tags]
