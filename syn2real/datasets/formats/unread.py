"""Recognizes files that may hold labels which no reader accepted, so that their images do not train as seabed."""

import os
import re
from contextlib import suppress
from pathlib import Path

from syn2real.datasets.formats.pairing import get_label_stem, normalize_name
from syn2real.datasets.inventory import HARMLESS_NAME_PATTERN, REASON_BY_SUFFIX
from syn2real.files import list_files

SAMPLE_BYTES = 1 << 20
MAX_SAMPLED_LINES = 20
STRUCTURED_SUFFIXES = (".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml", ".csv", ".tsv")
CONTAINER_SUFFIXES = (
    *(".npy", ".npz", ".mat", ".h5", ".hdf5", ".pkl", ".pickle", ".parquet", ".arrow", ".tfrecord", ".record"),
    *(".xls", ".xlsx", ".ods", ".shp", ".geojson", ".gpkg", ".roi", ".zip", ".7z", ".rar", ".tar", ".gz"),
)
LABEL_NAME_PATTERN = re.compile(r"label|annot|mask|ground.?truth|boxes|\bgt\b", re.I)
LABEL_DIRECTORY_PATTERN = re.compile(r"labels?|annotations?|masks?|gt|ground.?truth|segmentationclass", re.I)
COORDINATE_NAMES = r"x_?min|xtl|x1|x_?center|bbox(_\w+)?|bndbox|box2d|bounding_?box|region_shape_attributes"
COLLECTION_NAMES = r"bboxes|boxes|polygons?|points|segmentation|shapes|coordinates|annotations?|objects|regions"
COLUMN_PATTERN = re.compile(rf"\b({COORDINATE_NAMES}|polygon|segmentation)\b", re.I)
# A key of JSON, YAML or XML. In prose, or followed by a count, these words do not show labels.
GEOMETRY_KEY_PATTERN = re.compile(
    rf"""\b({COORDINATE_NAMES})["']? ?[:=]|\b({COLLECTION_NAMES})["']? ?:\s*[-\[{{]"""
    rf"|<({COORDINATE_NAMES}|{COLLECTION_NAMES})\b",
    re.I,
)
MAX_COORDINATE = 100_000  # larger numbers, and negative ones, are times and geographic positions
NUMBER_PATTERN = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.I)


def may_hold_labels(path: Path, relative_path: Path, image_stems: set[str]) -> bool:
    """Return whether a file has the keys or the rows of numbers that labels have, or is named like labels.

    Args:
        path: A file that is not an image, and that no reader accepted.
        relative_path: Its path within the source.
        image_stems: The normalized stems of the source's images.
    """
    suffix = path.suffix.lower()
    is_named_after_image = normalize_name(get_label_stem(path)) in image_stems
    if HARMLESS_NAME_PATTERN.fullmatch(path.name) or path.name.lower().endswith(".aux.xml"):
        return False
    if suffix in CONTAINER_SUFFIXES or not (os.access(path, os.R_OK) and path.is_file()):
        return is_named_after_image or bool(LABEL_NAME_PATTERN.search(str(relative_path)))
    if suffix in REASON_BY_SUFFIX and suffix not in (*STRUCTURED_SUFFIXES, ".txt"):
        return False
    text = _read_start(path)
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
    if suffix in (".csv", ".tsv"):  # a header that names no geometry shows a table of something else
        header = set(re.split(r"\W+", lines[0].lower())) if lines else set()
        has_position = {"x", "y"} <= header and bool(header & {"class", "label", "category", "w", "width"})
        has_geometry = any(COLUMN_PATTERN.search(line) or _is_label_row(line) for line in lines[:1])
        return has_position or has_geometry or '""rectanglelabels""' in text  # Label Studio nests JSON in a column
    if suffix in STRUCTURED_SUFFIXES:
        return bool(GEOMETRY_KEY_PATTERN.search(text))
    has_number_rows = any(map(_is_label_row, lines[:MAX_SAMPLED_LINES]))
    return has_number_rows or (text.lstrip().startswith(("{", "[", "<")) and bool(GEOMETRY_KEY_PATTERN.search(text)))


def find_labels_beside(source: Path, images: list[Path]) -> Path | None:
    """Return a file next to a directory of images, or in a directory such as Annotations/, that describes one of them.

    Args:
        source: A directory in which no labels were found.
        images: Its images.
    """
    directory = Path(os.path.abspath(source))  # noqa: PTH100
    stems, names = {normalize_name(path.stem) for path in images}, {path.name for path in images}
    with suppress(OSError):
        for sibling in sorted(set(directory.parent.iterdir()) - {directory}):
            is_label_directory = LABEL_DIRECTORY_PATTERN.fullmatch(sibling.name) and sibling.is_dir()
            for path in list_files(sibling) if is_label_directory else [sibling]:
                if is_label_directory and normalize_name(get_label_stem(path)) in stems:
                    return path
                if path.suffix.lower() in STRUCTURED_SUFFIXES and may_hold_labels(path, Path(), set()):
                    mentions = re.findall(rf"""{re.escape(directory.name)}[/\\]+([^"',;<\n/\\]+)""", _read_start(path))
                    if names & set(mentions):
                        return path
    return None


def _read_start(path: Path) -> str:
    """Only ASCII is of interest, and dropping the rest makes that of UTF-16 visible too."""
    with path.open("rb") as file:
        return file.read(SAMPLE_BYTES).replace(b"\0", b"").decode("ascii", "ignore")


def _is_label_row(line: str) -> bool:
    """A box takes four numbers, and a row adds at most a file name and a class of two words."""
    fields = re.findall(r"[^\s,;|\"()\[\]]+", line)
    numbers = [float(field) for field in fields if NUMBER_PATTERN.fullmatch(field)]
    return (
        len(numbers) >= 4 and len(fields) - len(numbers) <= 3 and all(-2 < value < MAX_COORDINATE for value in numbers)
    )
