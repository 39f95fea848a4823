"""Finds the scenes that show seabed which a model has seen, by content, so that re-encoding an image hides nothing.

The functions of `splits` compare file digests, which suffices only within one prepared dataset.
"""

import base64
import os
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from cachetools import LRUCache

from syn2real.datasets.alignment import TEXTURE_ROWS
from syn2real.datasets.deduplication import PerceptualHash, compute_perceptual_hash, group_images
from syn2real.datasets.images import read_grayscale
from syn2real.errors import InputError
from syn2real.structures.scenes import Scene, SceneCollection, SceneHashes

# What a checkpoint stores: "train", "validation" and "site" -> the hashes of the scenes in that role.
HashesByRole = Mapping[str, SceneHashes]

TRANSPOSED_SUFFIX = " transposed"
HEADER_BYTES = 24
_encoded_hashes: LRUCache[str, str] = LRUCache(200_000_000, getsizeof=len)  # a study trains many models on one dataset


def compute_scene_hashes(scenes: list[Scene], dataset: SceneCollection | None = None) -> SceneHashes:
    """Return the perceptual hashes of scenes and, for chips, of the images that they were cropped from.

    Args:
        scenes: Each with its `digest` set.
        dataset: The dataset that they belong to, if they may be chips.
    """
    hashes = _hash_images(scenes, transpose=False)
    source_hashes = dataset.source_hashes if dataset else {}
    for group in dict.fromkeys(scene.group for scene in scenes):
        hashes |= source_hashes.get(str(group), {})
    return hashes


def compute_training_hashes(
    dataset: SceneCollection, mix: list[SceneCollection], inherited: HashesByRole
) -> dict[str, SceneHashes]:
    """Return the `HashesByRole` of a model.

    Args:
        dataset: Its real data.
        mix: Its synthetic datasets, which may include a site's backgrounds.
        inherited: Those of the checkpoint that supplied its initial weights, if any.
    """
    if dataset.is_optical:  # photographs train no detector, and show no seabed
        return {}
    site_hashes = {digest: text for synthetic in mix for digest, text in synthetic.site_hashes.items()}
    return {
        "train": inherited.get("train", {}) | compute_scene_hashes(dataset.get_split("train"), dataset),
        "validation": compute_scene_hashes(dataset.get_split("validation"), dataset),
        "site": inherited.get("site", {}) | site_hashes,
    }


def find_seen_scenes(scenes: list[Scene], seen: SceneHashes, dataset: SceneCollection | None = None) -> list[Scene]:
    """Return the scenes that duplicate or overlap any seen image, at any scale, flip or quarter turn.

    Args:
        scenes: Each with its `digest` set.
        seen: From `compute_scene_hashes`.
        dataset: The dataset that `scenes` belong to, if they may be chips.
    """
    if not seen:
        return []
    candidates = compute_scene_hashes(scenes, dataset) | _hash_images(scenes, transpose=True)
    # Equal hashes are merged first, since an image with little texture cannot be aligned even with itself.
    hash_by_text = {text: _decode_hash(text) for text in (*seen.values(), *candidates.values())}
    strip_by_text = dict(zip(hash_by_text, group_images(list(hash_by_text.values())).strip, strict=True))
    seen_strips = {strip_by_text[text] for text in seen.values()}
    seen_keys = {key for key, text in candidates.items() if key in seen or strip_by_text[text] in seen_strips}
    source_hashes = dataset.source_hashes if dataset else {}
    seen_groups = {group for group, hashes in source_hashes.items() if not seen_keys.isdisjoint(hashes)}
    return [
        scene
        for scene in scenes
        if seen_keys & {scene.digest, scene.digest + TRANSPOSED_SUFFIX} or str(scene.group) in seen_groups
    ]


def check_content_unseen(
    model_name: object, hashes: HashesByRole, dataset: SceneCollection, scenes: list[Scene]
) -> None:
    """Raise `InputError` if a model was trained on the seabed of any scene.

    Args:
        model_name: The model to name in the error.
        hashes: Those that its checkpoint stores.
        dataset: The dataset of `scenes`.
        scenes: The scenes that must be held out.
    """
    if seen_scenes := find_seen_scenes(scenes, hashes.get("train", {}), dataset):
        raise InputError(
            f"{seen_scenes[0].path.name}: {model_name} was trained on this seabed, so its metrics would be biased"
        )


def check_holdout_content_unseen(model_name: object, seen: SceneHashes, dataset: SceneCollection) -> None:
    """Raise `InputError` if a model was trained on the seabed of any validation or test scene.

    Args:
        model_name: The model, or the synthetic dataset that it generated, to name in the error.
        seen: The hashes of scenes that it was trained on.
        dataset: The real dataset that it will be used with.
    """
    check_content_unseen(
        model_name, {"train": seen}, dataset, dataset.get_split("validation") + dataset.get_split("test")
    )


def _hash_images(scenes: list[Scene], transpose: bool) -> SceneHashes:
    def hash_image(scene: Scene) -> str:
        image = read_grayscale(scene.path)
        return _encode_hash(np.ascontiguousarray(image.T) if transpose else image, scene.digest)

    scene_by_key = {scene.digest + TRANSPOSED_SUFFIX * transpose: scene for scene in scenes}
    hashes = {key: _encoded_hashes.get(key, "") for key in scene_by_key}
    missing_keys = [key for key, text in hashes.items() if not text]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as executor:
        new_hashes = dict(
            zip(missing_keys, executor.map(hash_image, [scene_by_key[key] for key in missing_keys]), strict=True)
        )
    _encoded_hashes.update(new_hashes)
    return hashes | new_hashes


def _encode_hash(image: np.ndarray, digest: str) -> str:
    """The layout is a released format: an aspect ratio, an independent fraction and a checksum, then the textures."""
    image_hash = compute_perceptual_hash(image)
    # The checksum keeps different images with no texture apart. A blank image says nothing about any seabed.
    checksum = zlib.crc32(image.tobytes() if np.ptp(image) else digest.encode())
    header = np.array([image_hash.aspect_ratio, image_hash.independent_fraction, checksum], "<f8")
    planes = np.stack([image_hash.texture, *image_hash.end_textures]).swapaxes(1, 2).astype("<u8")  # compress better
    return base64.b64encode(zlib.compress(header.tobytes() + planes.tobytes())).decode()


def _decode_hash(text: str) -> PerceptualHash:
    content = zlib.decompress(base64.b64decode(text))
    aspect_ratio, independent_fraction, _ = np.frombuffer(content[:HEADER_BYTES], "<f8").tolist()
    planes = np.frombuffer(content[HEADER_BYTES:], "<u8").reshape(-1, 2, TEXTURE_ROWS, 2)
    texture, *end_textures = np.ascontiguousarray(planes.swapaxes(1, 2))
    return PerceptualHash(texture, tuple(end_textures), aspect_ratio, independent_fraction)
