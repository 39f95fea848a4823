"""Exports a dataset as a zip file, in CVAT's COCO 1.0 layout or Ultralytics' YOLO layout."""

import io
import json
import os
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from zipfile import ZipFile

import yaml
from PIL import Image

from syn2real.datasets.formats.coco import build_coco_annotations, build_coco_index
from syn2real.datasets.formats.pairing import normalize_name
from syn2real.datasets.formats.yolo import format_yolo_labels, has_given_mask
from syn2real.datasets.images import get_relative_names, read_grayscale
from syn2real.files import write_atomically
from syn2real.structures.scenes import Scene, SceneCollection

SUBSET_BY_SPLIT = {"train": "train", "validation": "val", "test": "test"}
PORTABLE_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")  # other images are converted to PNG
MAX_STEM_BYTES = 230  # leaves room for a counter and a suffix in a name of 255 bytes
# Surrogates stand for bytes that are not UTF-8. Readers take a backslash for a separator, and skip a leading dot.
UNPORTABLE_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\\\udc80-\udcff]|(?<![^/])\.")
Subsets = dict[str, dict[str, Scene]]  # subset name -> file name in the archive -> scene


def write_archive(dataset: SceneCollection, export_format: str, path: Path) -> None:
    """Write a dataset's images and labels to a zip file atomically.

    Args:
        dataset: Each of its splits becomes a subset.
        export_format: A key of `ARCHIVE_WRITERS`.
        path: The destination.
    """
    scenes_by_subset: dict[str, list[Scene]] = defaultdict(list)
    for scene in dataset.scenes:
        scenes_by_subset[SUBSET_BY_SPLIT[scene.split]].append(scene)
    # Ultralytics replaces the last `images` of a path with `labels`, so a YOLO name must have no directories.
    separator = "_" if export_format == "yolo" else "/"
    subsets = {subset: _assign_unique_names(scenes, separator) for subset, scenes in scenes_by_subset.items()}
    with write_atomically(path) as temporary_path, ZipFile(temporary_path, "w", strict_timestamps=False) as archive:
        for subset, scene_by_name in ARCHIVE_WRITERS[export_format](archive, dataset, subsets).items():
            for name, scene in scene_by_name.items():
                if scene.path.suffix.lower() in PORTABLE_SUFFIXES:
                    archive.write(scene.path, f"images/{subset}/{name}")
                else:
                    Image.fromarray(read_grayscale(scene.path)).save(buffer := io.BytesIO(), "PNG")
                    archive.writestr(f"images/{subset}/{name}", buffer.getvalue())


def _assign_unique_names(scenes: list[Scene], separator: str) -> dict[str, Scene]:
    """Use file names, or relative paths if those collide. Stems are made unique, since they name YOLO label files."""
    names = [scene.path.name for scene in scenes]
    names = names if len(set(names)) == len(names) else get_relative_names([scene.path for scene in scenes])
    scene_by_name, last_counter_by_stem = {}, dict[str, int]()
    for name, scene in zip(names, scenes, strict=True):
        stem = UNPORTABLE_CHARACTER_PATTERN.sub(_percent_encode, name.removesuffix(scene.path.suffix))
        stem = unique_stem = stem.replace("/", separator).encode()[:MAX_STEM_BYTES].decode(errors="ignore")
        while normalize_name(unique_stem) in last_counter_by_stem:
            last_counter_by_stem[normalize_name(stem)] += 1
            unique_stem = f"{stem}_{last_counter_by_stem[normalize_name(stem)]}"
        last_counter_by_stem[normalize_name(unique_stem)] = 1
        suffix = scene.path.suffix if scene.path.suffix.lower() in PORTABLE_SUFFIXES else ".png"
        scene_by_name[unique_stem + suffix] = scene
    return scene_by_name


def _percent_encode(match: re.Match[str]) -> str:
    return f"%{os.fsencode(match[0])[0]:02X}"


def _write_coco_labels(archive: ZipFile, dataset: SceneCollection, subsets: Subsets) -> Subsets:
    subsets = {"default": subsets["train"]} if list(subsets) == ["train"] else subsets
    info = {"description": f"{'Synthetic images' if dataset.source_scenes else 'Exported'} from syn2real"}
    for subset, scene_by_name in subsets.items():
        scenes = list(scene_by_name.values())
        document = build_coco_index(dataset.classes, scenes, list(scene_by_name))
        # CVAT refuses an annotation with no `segmentation` key.
        annotations = build_coco_annotations(dataset.classes, scenes)
        for entry in annotations:
            entry.setdefault("segmentation", [])
        document |= {"annotations": annotations, "licenses": [], "info": info}
        archive.writestr(f"annotations/instances_{subset}.json", json.dumps(document))
    return subsets


def _write_yolo_labels(archive: ZipFile, dataset: SceneCollection, subsets: Subsets) -> Subsets:
    directories, comment = {subset: f"images/{subset}" for subset in subsets}, ""
    for required_subset in ("train", "val"):
        if required_subset not in directories:
            directories[required_subset] = substitute = directories.get("train") or next(iter(directories.values()))
            comment += f"# Ultralytics requires `{required_subset}`, so it repeats {substitute}: nothing is held out.\n"
    data_yaml = directories | {"names": dict(enumerate(dataset.classes))}
    archive.writestr("data.yaml", comment + yaml.safe_dump(data_yaml, allow_unicode=True, sort_keys=False))
    as_polygons = any(has_given_mask(instance) for scene in dataset.scenes for instance in scene.instances)
    for subset, scene_by_name in subsets.items():
        for name, scene in scene_by_name.items():
            label_name = f"labels/{subset}/{PurePosixPath(name).with_suffix('.txt')}"
            archive.writestr(label_name, format_yolo_labels(scene, dataset.classes, as_polygons))
    return subsets


# Each writes the label files, and returns the subsets under the names that those files use.
ARCHIVE_WRITERS = {"coco": _write_coco_labels, "yolo": _write_yolo_labels}
