"""Reads and builds COCO annotations. Stored datasets and predictions use this format too."""

from pathlib import Path
from typing import Any

from pycocotools import mask as coco_mask

from syn2real.datasets.formats.pairing import ImageLocator
from syn2real.datasets.formats.parsing import (
    add_instance,
    check_image_size,
    compute_bounding_box,
    parse_class_name,
    parse_number,
    parse_xywh_box,
    wrap_parse_errors,
)
from syn2real.datasets.formats.shapes import rotate_box
from syn2real.datasets.formats.split_names import parse_split_name
from syn2real.datasets.images import read_image_size
from syn2real.structures.boxes import Size, get_box_area, get_box_size
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene, SceneCollection

DERIVED_MASK_SOURCE = "model-labelled"  # the stored `mask_source` of an instance with `mask_is_derived`
DETECTRON_CORNER_MODE = 0  # BoxMode.XYXY_ABS
# The Scene fields that a stored dataset adds to each image entry, under the same names.
SCENE_FIELDS = ("digest", "split", "group", "is_copy", "is_waterfall", "background")


def is_coco(document: Any) -> bool:
    """Return whether a document has COCO's `images` and `annotations` keys.

    Args:
        document: Any parsed JSON value.
    """
    return isinstance(document, dict) and "images" in document and "annotations" in document


def read_coco(
    path: Path, document: dict[str, Any], scene_fields: tuple[str, ...] = (), locator: ImageLocator | None = None
) -> SceneCollection:
    """Validate a COCO document and convert it to a dataset.

    Args:
        path: The annotation file. Image paths are resolved relative to it, and errors name it.
        document: The file's parsed contents.
        scene_fields: `SCENE_FIELDS` for a stored dataset, and empty for a user's file.
        locator: Finds the images that it lists. By default they may be anywhere.
    """
    scene_by_id: dict[str, Scene] = {}
    class_by_id: dict[str, str] = {}
    warnings: list[str] = []
    with wrap_parse_errors(f"{path}, categories"):
        for entry in document["categories"]:
            # Checkpoints record a stored dataset's class names verbatim, but a line break cannot be drawn as a label.
            is_verbatim = scene_fields and "\n" not in str(entry["name"])
            name = str(entry["name"]) if is_verbatim else parse_class_name(entry["name"])
            if class_by_id.setdefault(_parse_id(entry["id"]), name) != name:
                raise ValueError(f"id {entry['id']} is used twice")
    with wrap_parse_errors(path):
        for image_number, entry in enumerate(document["images"], 1):
            with wrap_parse_errors(f"{path}, image {image_number}"):
                image_path = (locator or ImageLocator()).find_image(path, entry["file_name"])
                scene = _read_scene(image_path, entry, scene_fields)
                if scene_by_id.setdefault(_parse_id(entry["id"]), scene) != scene:
                    raise ValueError(f"id {entry['id']} is used twice")
        for annotation_number, entry in enumerate(document["annotations"], 1):
            with wrap_parse_errors(location := f"{path}, annotation {annotation_number}"):
                for key, valid_ids in (("image_id", scene_by_id), ("category_id", class_by_id)):
                    if _parse_id(entry[key]) not in valid_ids:
                        raise ValueError(f"{key} {entry[key]!r} is not in the file")
                scene = scene_by_id[_parse_id(entry["image_id"])]
                instance = _parse_instance(entry, class_by_id[_parse_id(entry["category_id"])], scene.size)
                add_instance(scene, instance, location, warnings)
    classes = list(dict.fromkeys(class_by_id.values()))
    return SceneCollection(classes, list(scene_by_id.values()), path.parent, warnings=warnings)


def build_coco_index(classes: list[str], scenes: list[Scene], filenames: list[str]) -> dict[str, Any]:
    """Build the `images` and `categories` of a COCO document, with ids that start at 1.

    Args:
        classes: The class names, in category id order.
        scenes: The scenes, in image id order.
        filenames: The `file_name` of each scene.
    """
    return {
        "images": [
            {"id": image_id, "file_name": filename, "width": scene.size[0], "height": scene.size[1]}
            for image_id, (scene, filename) in enumerate(zip(scenes, filenames, strict=True), 1)
        ],
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(classes, 1)],
    }


def build_coco_annotations(
    classes: list[str], scenes: list[Scene], include_scores: bool = False
) -> list[dict[str, Any]]:
    """Build the `annotations` of a COCO document. Ids start at 1, since pycocotools treats id 0 as unmatched.

    Args:
        classes: The class names, in the order passed to `build_coco_index`.
        scenes: The scenes, in the order passed to `build_coco_index`.
        include_scores: Include each instance's `score`, as the COCO results format requires.
    """
    entries: list[dict[str, Any]] = []
    for image_id, scene in enumerate(scenes, 1):
        for instance in scene.instances:
            entry = {
                "id": len(entries) + 1,
                "image_id": image_id,
                "category_id": classes.index(instance.label) + 1,
                "bbox": [round(float(value), 2) for value in (*instance.box[:2], *get_box_size(instance.box))],
                "area": float(get_box_area(instance.box)),
                "iscrowd": 0,
            }
            if instance.mask:
                rle = instance.mask.to_rle(scene.size)
                entry |= {"segmentation": rle, "area": float(coco_mask.area(rle))}
            entry |= {"mask_source": DERIVED_MASK_SOURCE} if instance.mask_is_derived else {}
            entry |= {"is_painted": True} if instance.is_synthetic else {}
            entries.append(entry | {"score": instance.score} if include_scores else entry)
    return entries


def _parse_id(value: Any) -> str:
    """Converters write one id as 1, 1.0 and "1"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _read_scene(image_path: Path, entry: dict[str, Any], scene_fields: tuple[str, ...]) -> Scene:
    scene = Scene(image_path, read_image_size(image_path), **{key: entry[key] for key in scene_fields})
    check_image_size(scene, entry.get("width"), entry.get("height"))
    scene.range_fraction = None if entry.get("range_share") is None else float(entry["range_share"])
    scene.metres_per_px = float(entry.get("metres_per_px") or 0) or None
    if scene_fields:
        scene.clutter = [(x, y) for x, y in entry.get("clutter", [])]
        if "range_span" in entry:
            left, right = map(float, entry["range_span"])
            scene.range_span = left, right
        scene.source_scale = entry.get("source_scale")
    else:
        scene.named_split = parse_split_name(str(entry.get("split")))
    return scene


def _parse_instance(entry: dict[str, Any], label: str, size: Size) -> Instance:
    # `iscrowd` is ignored, since CVAT sets it on every RLE mask.
    segmentation, mask = entry.get("segmentation"), None
    if isinstance(segmentation, dict) and segmentation:
        mask = Mask.from_rle(segmentation, size)
    elif segmentation and any(segmentation):
        is_single_polygon = isinstance(segmentation[0], int | float)
        mask = Mask.from_polygons([segmentation] if is_single_polygon else list(filter(None, segmentation)), size)
    bbox = (entry["bbox"] if segmentation is None else entry.get("bbox")) or []
    if not any(bbox):
        box = mask.extent if mask else (0, 0, 0, 0)
    elif entry.get("bbox_mode") == DETECTRON_CORNER_MODE and len(bbox) == 4:
        box = compute_bounding_box(list(map(parse_number, bbox)))
    else:
        box = parse_xywh_box(bbox)
    attributes = entry.get("attributes")  # CVAT stores a rotated rectangle upright, with its angle here
    if isinstance(attributes, dict) and (degrees := parse_number(attributes.get("rotation") or 0)):
        box = mask.extent if mask else rotate_box(box, degrees)
    is_derived = entry.get("mask_source") == DERIVED_MASK_SOURCE
    return Instance(box, label, mask, mask_is_derived=is_derived, is_synthetic=bool(entry.get("is_painted")))
