"""The output files of `predict`: contacts as CSV and GeoJSON, file statuses, and masks as COCO results."""

import csv
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from syn2real.datasets.formats.coco import build_coco_annotations, build_coco_index, read_coco
from syn2real.datasets.formats.parsing import wrap_parse_errors
from syn2real.datasets.images import escape_undecodable_bytes
from syn2real.errors import InputError
from syn2real.files import check_format_version, hash_file, read_json, write_atomically, write_json
from syn2real.structures.scenes import Contact, ContactMeasurement, Scene, SceneCollection

PREDICTIONS_FORMAT_VERSION = 1
FILE_STATUS_FORMAT_VERSION = 1
MASKS_FILE, IMAGE_INDEX_FILE = "masks.json", "images.json"

BOX_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
CONTACT_COLUMNS = ("image", "class", "score", *BOX_COLUMNS, *asdict(ContactMeasurement()), "sightings")
FILE_STATUS_COLUMNS = ("file", "status", "contacts", "reason", "format")
DECIMALS_BY_COLUMN = {"score": 7, "latitude": 7, "longitude": 7, "sightings": 0}
DEFAULT_DECIMALS = 2
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True)
class FileStatusRow:
    """What `predict` did with one input file.

    Attributes:
        name: The file's name, as in the contacts.
        status: "used", "partly used", "failed", "not understood" or "ignored".
        contact_count: None unless some of it was searched.
        reason: Why it has that status, and any warnings.
    """

    name: str
    status: str
    contact_count: int | None
    reason: str


def write_file_statuses(path: Path, rows: Iterable[FileStatusRow]) -> None:
    """Write a CSV file with `FILE_STATUS_COLUMNS` atomically.

    Args:
        path: The destination.
        rows: One for each input file.
    """
    cells = (
        [
            escape_csv_formula(row.name, "./"),
            row.status,
            "" if row.contact_count is None else str(row.contact_count),
            escape_csv_formula(row.reason),
            str(FILE_STATUS_FORMAT_VERSION),
        ]
        for row in rows
    )
    _write_csv(path, FILE_STATUS_COLUMNS, cells)


def write_contacts(path: Path, contacts: list[Contact]) -> None:
    """Write a CSV file with `CONTACT_COLUMNS` atomically.

    Args:
        path: The destination.
        contacts: One row each, in this order. Unknown measurements are empty cells.
    """
    cells = (
        [
            escape_csv_formula(contact.image, "./"),
            escape_csv_formula(contact.instance.label),
            *(
                "" if value is None else f"{value:.{DECIMALS_BY_COLUMN.get(column, DEFAULT_DECIMALS)}f}"
                for column, value in get_numeric_fields(contact).items()
            ),
        ]
        for contact in contacts
    )
    _write_csv(path, CONTACT_COLUMNS, cells)


def write_geojson(path: Path, contacts: list[Contact]) -> None:
    """Write a GeoJSON FeatureCollection atomically.

    Args:
        path: The destination.
        contacts: One Point feature each. Contacts with no geographic position are omitted.
    """
    features = []
    for contact in contacts:
        fields = {
            column: value and round(value, DECIMALS_BY_COLUMN.get(column, DEFAULT_DECIMALS))
            for column, value in get_numeric_fields(contact).items()
        }
        point = {"type": "Point", "coordinates": [fields.pop("longitude"), fields.pop("latitude")]}
        if contact.measurement.latitude is not None:
            properties = {"image": contact.image, "class": contact.instance.label, **fields}
            features.append({"type": "Feature", "geometry": point, "properties": properties})
    write_json(path, {"type": "FeatureCollection", "features": features})


def escape_csv_formula(cell: str, prefix: str = "'") -> str:
    """Prevent a spreadsheet from evaluating a cell as a formula.

    Args:
        cell: The text of the cell.
        prefix: Prepended if `cell` starts with one of `FORMULA_PREFIXES`. "./" keeps a relative path valid.
    """
    return prefix + cell if cell.startswith(FORMULA_PREFIXES) else cell


def write_predictions(output_directory: Path, classes: list[str], scene_by_name: dict[str, Scene]) -> None:
    """Write COCO results to `MASKS_FILE`, and their images and categories to `IMAGE_INDEX_FILE`.

    Args:
        output_directory: Receives both files. Frames saved in it are recorded by relative path, and other images by
            absolute path.
        classes: The detector's class names.
        scene_by_name: The reported image name -> its scene, with the predicted instances and any digest.
    """
    scenes = list(scene_by_name.values())
    index = build_coco_index(classes, scenes, list(scene_by_name))
    for entry, scene in zip(index["images"], scenes, strict=True):
        is_saved_frame = (
            scene.path.is_relative_to(output_directory)
            and entry["file_name"] == scene.path.relative_to(output_directory).as_posix()
        )
        entry["path"] = entry["file_name"] if is_saved_frame else os.fspath(scene.path.absolute())
        entry |= {"digest": scene.digest} if scene.digest else {}
    index["info"] = {"syn2real_predictions": {"format": PREDICTIONS_FORMAT_VERSION}}
    write_json(output_directory / MASKS_FILE, build_coco_annotations(classes, scenes, include_scores=True))
    write_json(output_directory / IMAGE_INDEX_FILE, index)


def read_predictions(directory: Path) -> SceneCollection:
    """Read predictions as labels, with `mask_is_derived` set on every instance.

    Args:
        directory: The output directory of `write_predictions`.

    Raises:
        InputError: An image has changed, so its predictions no longer describe it.
    """
    index_path, masks_path = directory / IMAGE_INDEX_FILE, directory / MASKS_FILE
    index = read_json(index_path) if index_path.exists() else {}
    with wrap_parse_errors(index_path):
        if "info" not in index:
            raise InputError(f"{directory}: does not record its image paths; predict again, without --contacts_only")
        check_format_version(index_path, index["info"]["syn2real_predictions"]["format"], PREDICTIONS_FORMAT_VERSION)
        for entry in index["images"]:
            path = directory / entry["path"]
            if "digest" in entry and path.is_file() and hash_file(path) != entry["digest"]:
                raise InputError(f"{path}: has changed since its contacts were found; repeat predict")
        index["images"] = [entry | {"file_name": entry["path"]} for entry in index["images"]]
    dataset = read_coco(masks_path, index | {"annotations": read_json(masks_path)})
    for scene in dataset.scenes:
        scene.instances = [replace(instance, mask_is_derived=True) for instance in scene.instances]
    return dataset


def _write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(map(escape_undecodable_bytes, row) for row in rows)


def get_numeric_fields(contact: Contact) -> dict[str, Any]:
    """Return the values of `CONTACT_COLUMNS` after the image and the class.

    Args:
        contact: The contact.
    """
    box = dict(zip(BOX_COLUMNS, map(float, contact.instance.box), strict=True))
    return {"score": contact.instance.score, **box, **asdict(contact.measurement), "sightings": contact.sightings}
