"""Reads the splits that a source specifies, in directory names, image lists and data.yaml."""

import re
from collections import defaultdict
from pathlib import Path

from syn2real.config import Split
from syn2real.datasets.formats.class_names import is_data_yaml, read_data_yaml
from syn2real.datasets.formats.pairing import ImageIndex, split_path
from syn2real.files import read_text
from syn2real.structures.scenes import Scene

SPLIT_ALIASES: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
SPLIT_NAME_PATTERN = re.compile(
    rf"(?:\w*(?:obj|images?|instances|annotations?)[_.-])?({'|'.join(SPLIT_ALIASES)})[ _-]?(?:\d*|set|data|images)"
)


def parse_split_name(name: str) -> Split | None:
    """Return the split that a name denotes, or None.

    Args:
        name: A directory name or file stem. `valid`, `train2017`, `obj_test_data` and `instances_val` match;
            `harbour test` does not.
    """
    match = SPLIT_NAME_PATTERN.fullmatch(name.lower())
    return SPLIT_ALIASES[match[1]] if match else None


def read_named_splits(scenes: list[Scene], source: Path, files: list[Path]) -> list[Path]:
    """Set `named_split` from image lists and data.yaml, or else from the innermost directory named after a split.

    Args:
        scenes: Modified in place, unless the annotation file already set `named_split`. For an image in several
            lists, the precedence is train, validation, then test.
        source: The directory or COCO file that the scenes were read from.
        files: Every file of `source`.

    Returns:
        The image lists that were read.
    """
    listed_splits, list_paths = _read_split_lists(ImageIndex(scene.path for scene in scenes), files)
    root = source.absolute().parent.parent if source.is_file() else source.absolute().parent
    for scene in scenes:
        path, splits = scene.path.absolute(), listed_splits[scene.path]
        directory_names = path.relative_to(root).parts[:-1] if path.is_relative_to(root) else ()
        listed_split = ("train" if "train" in splits else max(splits)) if splits else None
        directory_split = next(filter(None, map(parse_split_name, directory_names[::-1])), None)
        scene.named_split = scene.named_split or listed_split or directory_split
    return list_paths


def _read_split_lists(image_index: ImageIndex, files: list[Path]) -> tuple[dict[Path, set[Split]], list[Path]]:
    """Return the splits that list each image, in files such as val.txt or in data.yaml, and those list files."""
    split_by_list_file = {
        path: split for path in files if path.suffix.lower() == ".txt" and (split := parse_split_name(path.stem))
    }
    splits_by_image: dict[Path, set[Split]] = defaultdict(set)
    for yaml_path in filter(is_data_yaml, files):
        for key, value in read_data_yaml(yaml_path).items():
            for entry in value if isinstance(value, list) else [value]:
                if key not in SPLIT_ALIASES or not isinstance(entry, str):
                    continue
                # An entry names either a list file or an image directory.
                if parts := [part for part in split_path(entry) if part != ".."]:
                    split_by_list_file |= {
                        path: SPLIT_ALIASES[key]
                        for path in files
                        if parts[-1] == path.name.lower() != path.stem.lower()
                    }
                    for path in image_index.paths:
                        if f"/{'/'.join(parts)}/" in f"/{'/'.join(split_path(str(path.relative_to(path.anchor))))}":
                            splits_by_image[path].add(SPLIT_ALIASES[key])
    for path, split in split_by_list_file.items():
        for line in read_text(path).splitlines():
            if len(matches := image_index.find_by_name(line.strip().strip('"'))) == 1:
                splits_by_image[matches[0]].add(split)
    return splits_by_image, list(split_by_list_file)
