"""Reads the metadata.jsonl of a Hugging Face image folder: one line per image, with boxes as x, y, width, height."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from syn2real.datasets.formats.class_names import ClassNames
from syn2real.datasets.formats.pairing import ImageLocator
from syn2real.datasets.formats.parsing import (
    add_instance,
    check_image_size,
    get_indexed_class_name,
    parse_class_name,
    parse_xywh_box,
    wrap_parse_errors,
)
from syn2real.datasets.images import read_image_size
from syn2real.files import build_json_object, read_text
from syn2real.structures.scenes import Instance, Scene, SceneCollection

CATEGORY_KEYS = ("category", "categories", "label", "labels", "category_id")


def is_image_folder_metadata(path: Path) -> bool:
    """Return whether a JSON Lines file starts with entries that have `file_name` and `objects`.

    Args:
        path: An existing file.
    """
    with path.open("rb") as file:
        start = file.read(1 << 20)
    return b'"file_name"' in start and b'"objects"' in start


def read_image_folder_metadata(
    path: Path, locator: ImageLocator, get_class_names: Callable[[], ClassNames]
) -> SceneCollection:
    """Convert a metadata.jsonl file to a dataset.

    Args:
        path: The file. `objects` is a mapping of lists, or a list of mappings.
        locator: Finds the images that it lists.
        get_class_names: Called only if a category is an index.
    """
    dataset = SceneCollection([], [])
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        with wrap_parse_errors(location := f"{path}, line {line_number}"):
            entry = json.loads(line, object_pairs_hook=build_json_object)
            image_path = locator.find_image(path, entry["file_name"])
            dataset.scenes.append(scene := Scene(image_path, read_image_size(image_path)))
            check_image_size(scene, entry.get("width"), entry.get("height"))
            for bbox, category in _list_objects(entry["objects"] or []):
                is_index = isinstance(category, int | float)
                label = (
                    get_indexed_class_name(category, get_class_names().by_index)
                    if is_index
                    else parse_class_name(category)
                )
                add_instance(scene, Instance(parse_xywh_box(bbox), label), location, dataset.warnings)
    return dataset


def _list_objects(objects: Any) -> list[tuple[Any, Any]]:
    if isinstance(objects, list):
        return [(fields["bbox"], _get_category(fields)) for fields in objects]
    boxes, categories = objects["bbox"], _get_category(objects)
    if not isinstance(categories, list) or len(boxes) != len(categories):
        raise ValueError("objects needs a list with one category for each bbox")
    return list(zip(boxes, categories, strict=True))


def _get_category(fields: dict[str, Any]) -> Any:
    return fields[next((key for key in CATEGORY_KEYS if key in fields), "category")]
