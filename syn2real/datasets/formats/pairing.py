"""Matches label files, and the image names recorded in them, to image files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from syn2real.errors import InputError

WILDCARD = "/"  # stands for any one directory in a lookup key; no directory can have this name
# Converters and Windows' hidden extensions leave names such as a.xml.txt and a.txt.txt.
LABEL_SUFFIXES_PATTERN = re.compile(r"(\.(txt|xml|json))+$", re.I)


def normalize_name(name: str) -> str:
    """Convert to case-folded NFC, since Windows ignores case and macOS decomposes accented characters.

    Args:
        name: A file or directory name.
    """
    return unicodedata.normalize("NFC", name).casefold()


def split_path(recorded_path: str) -> list[str]:
    """Split a path into normalized components.

    Args:
        recorded_path: A path from any operating system, with forward slashes or backslashes.
    """
    return [normalize_name(part) for part in PurePosixPath(recorded_path.replace("\\", "/")).parts]


def get_label_stem(path: Path) -> str:
    """Return the name or stem of the image that a label file describes.

    Args:
        path: The label file.
    """
    return LABEL_SUFFIXES_PATTERN.sub("", path.stem)


class ImageIndex:
    """Looks up images by normalized name, with or without the file extension.

    Args:
        paths: The image files, available afterward as the list `paths`.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = list(paths)
        self._by_trailing_parts: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self._by_pattern: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self._image_directories = {_get_directory_parts(path) for path in self.paths}
        for path in self.paths:
            parts, stem = _get_directory_parts(path), normalize_name(path.stem)
            for name in {stem, normalize_name(path.name)}:
                self._by_pattern[*parts, name].append(path)
                for start in range(len(parts) + 1):
                    self._by_trailing_parts[*parts[start:], name].append(path)
                for index in range(len(parts) + 1):  # the wildcard is inserted at `index`, or replaces that directory
                    for tail_start in {index, min(index + 1, len(parts))}:
                        self._by_pattern[*parts[:index], WILDCARD, *parts[tail_start:], name].append(path)

    def find_by_name(self, recorded_path: str) -> list[Path]:
        """Return the images that share the most trailing components with a path.

        Args:
            recorded_path: A path that may come from another machine, or lack its extension.
        """
        parts = split_path(recorded_path)
        keys = (tuple(parts[start:]) for start in range(len(parts)))
        return next((self._by_trailing_parts[key] for key in keys if key in self._by_trailing_parts), [])

    def pair_label_files(
        self, label_paths: Iterable[Path], get_stem: Callable[[Path], str] = get_label_stem
    ) -> list[tuple[Path, Path]]:
        """Return (image, label file) pairs, matched by stem. An image may have several files.

        A file describes an image in its own directory or, if that has no images, in one whose path differs by one
        component, such as images/ for labels/.

        Args:
            label_paths: The label files. Those that match no image are omitted.
            get_stem: Returns the stem of the image that a label file describes.

        Raises:
            InputError: A file matches images in several directories.
        """
        pairs = []
        for label_path in label_paths:
            parts, stem = _get_directory_parts(label_path), normalize_name(get_stem(label_path))
            images = self._by_pattern.get((*parts, stem), [])
            if not images and parts not in self._image_directories:
                keys = ((*parts[:index], WILDCARD, *parts[index + 1 :], stem) for index in reversed(range(len(parts))))
                images = next((self._by_pattern[key] for key in keys if key in self._by_pattern), [])
                if len({image.parent for image in images}) > 1:
                    images = [image for image in images if "images" in _get_directory_parts(image)] or images
                if len({image.parent for image in images}) > 1:
                    raise InputError(f"{label_path}: could belong to {images[0]} or to {images[-1]}")
            images = [image for image in images if image.stem == get_stem(label_path)] or images
            pairs += [(image, label_path) for image in dict.fromkeys(images)]
        return pairs


@dataclass(frozen=True)
class ImageLocator:
    """Finds the images that an annotation file lists.

    Attributes:
        root: If given, images outside this directory are refused, so that a file from someone else cannot pull a
            private image into a dataset.
        index: Searched by name for an image that is not in one of the conventional directories.
    """

    root: Path | None = None
    index: ImageIndex | None = None

    def find_image(self, annotation_path: Path, recorded_name: Any, subset: str | None = None) -> Path:
        """Return the image's path, raising `ValueError` if it is missing, ambiguous or outside `root`.

        Args:
            annotation_path: The file that lists it.
            recorded_name: Its path as recorded, on any operating system.
            subset: The directory of its split. By default it is `train` for a file named instances_train.json.
        """
        name, subset = str(recorded_name).replace("\\", "/"), subset or annotation_path.stem.rpartition("_")[2]
        parent, above = annotation_path.parent, annotation_path.absolute().parent.parent
        directories = [parent, parent / "images" / subset, parent / "images"]
        directories += [above / "images" / subset, above / subset, above / "images", above]
        existing_paths = list(filter(os.path.isfile, (directory / name for directory in directories)))
        if image_path := next(filter(self._is_inside_root, existing_paths), None):
            return image_path
        matches = self.index.find_by_name(name) if self.index else []
        matches = [path for path in matches if path.is_relative_to(parent)] or matches
        matches = [path for path in matches if subset in path.parts] or matches
        if len(matches) > 1:
            raise ValueError(f"{name} could be {matches[0]} or {matches[1]}")
        if not matches and existing_paths:
            raise ValueError(f"{name} is outside the source; if it belongs to the dataset, copy it in")
        if not matches:
            raise ValueError(f"cannot find {name}")
        return matches[0]

    def _is_inside_root(self, path: Path) -> bool:
        # Links are not resolved, since datasets often link to their images. Extraction creates no links.
        return self.root is None or Path(os.path.abspath(path)).is_relative_to(os.path.abspath(self.root))  # noqa: PTH100


def _get_directory_parts(path: Path) -> tuple[str, ...]:
    # Path.resolve() would replace a symbolic link's name with its target's.
    return tuple(map(normalize_name, Path(os.path.abspath(path)).parent.parts))  # noqa: PTH100
