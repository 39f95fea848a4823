"""Saves and opens prepared and synthetic datasets: COCO directories that also record splits and provenance."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from syn2real.datasets.formats.coco import SCENE_FIELDS, build_coco_annotations, build_coco_index, is_coco, read_coco
from syn2real.datasets.formats.pairing import ImageLocator
from syn2real.datasets.images import escape_undecodable_bytes
from syn2real.errors import InputError
from syn2real.files import check_format_version, hash_file, read_json, write_json
from syn2real.structures.scenes import SPLITS, SceneCollection

DATASET_FORMAT_VERSION = 1
ANNOTATIONS_FILE = "annotations.json"
# SceneCollection field -> key in annotations.json. The keys are a released format.
STORED_KEYS = {
    "preparation_settings": "prepared_with",
    "source_scenes": "drew_on",
    "site_scenes": "site",
    "object_px": "object_px",
    "provenance": "made_with",
    "source_hashes": "source_hashes",
    "site_hashes": "site_hashes",
    "inherited_hashes": "inherited_hashes",
    "source_names": "sources",
}
MAX_NAME_LENGTH = 120


def save_dataset(dataset: SceneCollection) -> None:
    """Write annotations.json. Call this last, since that file marks the directory as complete.

    Args:
        dataset: Its images must already be under `dataset.directory`.
    """
    document = build_coco_index(
        dataset.classes, dataset.scenes, [dataset.get_relative_name(scene) for scene in dataset.scenes]
    )
    for entry, scene in zip(document["images"], dataset.scenes, strict=True):
        entry |= {key: getattr(scene, key) for key in SCENE_FIELDS}
        entry |= {} if scene.range_fraction is None else {"range_share": scene.range_fraction}
        entry |= {"range_span": scene.range_span} if scene.range_span else {}
        entry |= {"metres_per_px": scene.metres_per_px} if scene.metres_per_px else {}
        entry |= {"source_scale": scene.source_scale} if scene.source_scale else {}
        entry |= {"clutter": scene.clutter} if scene.clutter else {}
    document["annotations"] = build_coco_annotations(dataset.classes, dataset.scenes)
    document["info"] = {
        "syn2real": {"format": DATASET_FORMAT_VERSION}
        | {key: getattr(dataset, name) for name, key in STORED_KEYS.items()}
    }
    write_json(dataset.directory / ANNOTATIONS_FILE, document)


def get_source_name(source: Path) -> str:
    """Return a short name for a source, which does not reveal the directories above it.

    Args:
        source: A path as the user gave it, or the name of a built-in source.
    """
    parts = [part for part in source.parts if part not in (source.anchor, "..")]
    return escape_undecodable_bytes("/".join(parts[-2:]) or source.resolve().name)


def get_dataset_name(dataset: SceneCollection) -> str:
    """Return the names of a dataset's sources, or else that of its directory.

    Args:
        dataset: Any dataset.
    """
    return (", ".join(dataset.source_names) or get_source_name(dataset.directory))[:MAX_NAME_LENGTH]


def get_dataset_metadata(document: Any) -> dict[str, Any] | None:
    """Return `info.syn2real` of a COCO document, or None if `save_dataset` did not write the document.

    Args:
        document: Any parsed JSON value.
    """
    info = document.get("info") if is_coco(document) else None
    return info.get("syn2real") if isinstance(info, dict) else None


def open_dataset(source: Path, allow_changed_images: bool = True) -> SceneCollection | None:
    """Open the output of `prepare` or `generate`, or return None if the source is anything else.

    Args:
        source: A dataset directory or its annotations file.
        allow_changed_images: If False, an image that differs from the one that was labelled raises `InputError`.
    """
    path = source if source.suffix == ".json" else source / ANNOTATIONS_FILE
    document = read_json(path) if path.is_file() else None
    metadata = get_dataset_metadata(document)
    if not (metadata and document):
        return None
    check_format_version(path, metadata["format"], DATASET_FORMAT_VERSION)
    stored_fields = {name: metadata[key] for name, key in STORED_KEYS.items() if key in metadata}
    dataset = replace(read_coco(path, document, SCENE_FIELDS, ImageLocator(path.parent)), **stored_fields)
    split_by_group: dict[int, str] = {}
    for scene in dataset.scenes:
        # Users may edit the directory, so the digests are recomputed and the splits are validated.
        stored_digest, scene.digest = scene.digest, hash_file(scene.path)
        if not allow_changed_images and stored_digest not in ("", scene.digest):
            raise InputError(
                f"{scene.path}: has changed since it was labelled; restore it or, if its labels still fit, "
                f"set its digest in {path.name} to {scene.digest}"
            )
        if scene.split not in SPLITS:
            raise InputError(f"{path}: {scene.path.name} has split {scene.split!r}, not train, validation or test")
        if split_by_group.setdefault(scene.group, scene.split) != scene.split:
            raise InputError(f"{path}: the scenes of group {scene.group} share seabed, so they cannot be in two splits")
    return dataset


def open_synthetic_dataset(source: Path) -> SceneCollection:
    """Open the output of `generate`, raising `InputError` if the source does not record its source scenes.

    Args:
        source: A dataset directory or its annotations file.
    """
    dataset = open_dataset(source)
    if dataset is None or not dataset.is_synthetic:
        raise InputError(f"{source}: not a dataset made by `generate`, so it cannot be checked for data leakage")
    return dataset


def open_prepared_dataset(sources: list[Path]) -> SceneCollection | None:
    """Open a real dataset that `prepare` wrote.

    Args:
        sources: The result is None unless this is exactly one such dataset.
    """
    dataset = open_dataset(sources[0]) if len(sources) == 1 else None
    return None if dataset is None or dataset.is_synthetic else dataset
