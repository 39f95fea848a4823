"""Finds and reads the files that name the class indices of YOLO labels and masks."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from syn2real.datasets.formats.parsing import parse_class_name, wrap_parse_errors
from syn2real.datasets.images import is_image
from syn2real.errors import InputError
from syn2real.files import read_text, walk_files
from syn2real.yaml_loading import MAX_YAML_SIZE, read_yaml_mapping

NAMES_FILE_PATTERN = re.compile(
    r"(((.*[_. -])?(classes|class[_ -]?(names|list)|label[_ -]?(names|list))|labels|names|.*\.names)(\.txt)+"
    r"|.*\.names|_darknet\.labels)",
    re.I,
)
DATA_YAML_PATTERN = re.compile(r"data(set)?\.ya?ml", re.I)
NAMES_KEY_PATTERN = re.compile(rb"""(^|[{,])\s{0,8}["']?names["']? *:""", re.M)
INDEXED_LINE_PATTERN = re.compile(r"(\d+)\s*[\s:,;=]\s*(\S.*)")
COMMENT_LINE_PATTERN = re.compile(r"#(?![0-9a-f]{6}$)")  # the class of a colored mask is named like #ff0000
LAYOUT_DIRECTORY_PATTERN = re.compile(r"(jpeg)?images|labels|(train|val|valid|validation|test)\d*", re.I)


@dataclass(frozen=True)
class ClassNames:
    """What a source's names files declare.

    Attributes:
        by_index: Class index -> name. Empty if there is no names file.
        paths: The files that declare them.
        keypoint_value_count: The numbers after each YOLO box, from `kpt_shape`, or 0.
    """

    by_index: dict[int, str] = field(default_factory=dict)
    paths: list[Path] = field(default_factory=list)
    keypoint_value_count: int = 0


def is_names_file(path: Path) -> bool:
    """Return whether a file is a list of class names, judging by its name, or an Ultralytics dataset file.

    Args:
        path: An existing file.
    """
    return bool(NAMES_FILE_PATTERN.fullmatch(path.name)) or is_data_yaml(path)


def is_data_yaml(path: Path) -> bool:
    """Return whether a file is data.yaml, or YAML of any other name with a `names` key.

    Args:
        path: An existing file. It is not parsed, so that an unrelated file cannot raise an error.
    """
    if path.suffix.lower() not in (".yaml", ".yml"):
        return False
    with path.open("rb") as file:
        start = file.read(MAX_YAML_SIZE).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    return bool(DATA_YAML_PATTERN.fullmatch(path.name) or NAMES_KEY_PATTERN.search(start))


def read_data_yaml(path: Path) -> dict[str, Any]:
    """Parse an Ultralytics dataset file. Scalars are strings, so a class named `no` is not a boolean.

    Args:
        path: A YAML file whose top level is a mapping.
    """
    return {key.lower(): value for key, value in read_yaml_mapping(path, ["*"]).items()}


def find_class_names(source: Path, files: list[Path], warnings: list[str]) -> ClassNames:
    """Read the names files in a source or, if it has none, the nearest ones around it.

    Args:
        source: The source directory.
        files: Every file under it.
        warnings: Receives the location of names that come from outside the source.
    """
    if (class_names := _read_names_files(files)).by_index:
        return class_names
    for outside_files in _list_surrounding_files(source):
        if (outside_names := _read_names_files(outside_files)).by_index:
            warnings.append(f"{source}: took the class names from {outside_names.paths[0]}")
            return outside_names
    return class_names


def _list_surrounding_files(source: Path) -> Iterator[list[Path]]:
    """Yield the files of the parent, then of its other directories, and continue upward from train/ or images/."""
    directory = Path(os.path.abspath(source))  # noqa: PTH100
    while directory != directory.parent:
        siblings = _list_directory(directory.parent)
        yield [path for path in siblings if _may_describe(path, directory)]
        yield [
            path
            for sibling in siblings
            if sibling != directory
            for path in _list_directory(sibling)
            if NAMES_FILE_PATTERN.fullmatch(path.name) and os.path.isfile(path)  # noqa: PTH113
            if not any(is_image(other) for other, _ in walk_files(sibling))  # or else it is another dataset
        ]
        if not (
            LAYOUT_DIRECTORY_PATTERN.fullmatch(directory.name)
            and LAYOUT_DIRECTORY_PATTERN.fullmatch(directory.parent.name)
        ):
            return
        directory = directory.parent


def _may_describe(path: Path, directory: Path) -> bool:
    """A YAML file with a name of its own belongs to another dataset, unless it refers to this directory."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK) and is_names_file(path)):  # noqa: PTH113
        return False
    has_standard_name = NAMES_FILE_PATTERN.fullmatch(path.name) or DATA_YAML_PATTERN.fullmatch(path.name)
    return bool(has_standard_name) or directory.name in re.split(r"[\s/\\'\",\[\]]", read_text(path, MAX_YAML_SIZE))


def _list_directory(directory: Path) -> list[Path]:
    with suppress(OSError):  # a file, or another user's directory
        return sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    return []


def _read_names_files(files: Iterable[Path]) -> ClassNames:
    by_index: dict[int, str] = {}
    paths, keypoint_value_count = list[Path](), 0
    for path in (path for path in files if os.access(path, os.R_OK) and is_names_file(path)):
        with wrap_parse_errors(path):
            if is_data_yaml(path):
                names = _parse_yaml_names(fields := read_data_yaml(path))
                keypoint_count, dimension_count = map(int, fields.get("kpt_shape") or (0, 0))
                keypoint_value_count = keypoint_value_count or keypoint_count * dimension_count
            else:
                names = _parse_names_list(read_text(path))
        if names and paths and names != by_index:
            raise InputError(f"{path}: its class names differ from those in {paths[0]}")
        if names:
            by_index = names
            paths.append(path)
    return ClassNames(by_index, paths, keypoint_value_count)


def _parse_yaml_names(fields: dict[str, Any]) -> dict[int, str]:
    names = fields.get("names") or []
    if isinstance(names, str):
        raise ValueError("names: expected a list, such as [mine, rock]")
    indexed_names = names.items() if isinstance(names, dict) else enumerate(names)
    by_index = {int(index): parse_class_name(name) for index, name in indexed_names}
    if len(by_index) < len(names):
        raise ValueError("names: a class index is repeated")
    return by_index


def _parse_names_list(text: str) -> dict[int, str]:
    lines = [line for line in map(str.strip, text.splitlines()) if line and not COMMENT_LINE_PATTERN.match(line)]
    indexed_names = {int(match[1]): match[2] for match in map(INDEXED_LINE_PATTERN.fullmatch, lines) if match}
    # Names such as "2 m cone" also start with a number, so the indices must count from 0.
    names = indexed_names if sorted(indexed_names) == list(range(len(lines))) else dict(enumerate(lines))
    return {index: parse_class_name(name) for index, name in sorted(names.items())}
