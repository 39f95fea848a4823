"""Groups duplicate frames, and frames that overlap along track, by perceptual hash.

`inspect_scenes` also detects waterfalls and derives masks from boxes, while each image is decoded.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from syn2real.console import track_progress
from syn2real.datasets.alignment import (
    SIGN,
    TEXTURE_COLUMNS,
    TEXTURE_ROWS,
    VALID,
    Alignment,
    find_alignments,
    pack_bits,
)
from syn2real.datasets.duplicates import mark_duplicates
from syn2real.datasets.images import read_grayscale
from syn2real.sonar.measurement import derive_mask
from syn2real.sonar.processing import detect_waterfall
from syn2real.structures.boxes import Size, expand_box, get_box_size, get_image_size, to_pixel_window
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene

MIN_STRIP_AGREEMENT = 0.4
MIN_STRIP_Z_SCORE = 8.0  # prevents chance matches between small or blurred frames
MIN_DUPLICATE_AGREEMENT = 0.6  # exceeds that of a second pass over the same seabed, which has independent speckle
MIN_BLOCK_AGREEMENT = 0.3  # required of duplicates in each block of a 4 x 4 grid
MIN_CELLS_PER_BLOCK = 512  # of 2048; sparser blocks are mostly borders of flat regions, which recompression shifts
# Roboflow names each augmented variant of an image NAME.rf.HASH. Its rotations and crops defeat the hash.
ROBOFLOW_STEM_PATTERN = re.compile(r"(.+?)\.rf\.[0-9A-Za-z]{16,}.*")


@dataclass(frozen=True, eq=False)
class PerceptualHash:
    """The binary textures of one frame, in the layout that `alignment` defines.

    Attributes:
        texture: The whole frame, resized to a square.
        end_textures: Its first and last rows at the original aspect ratio. Empty for a square frame.
        aspect_ratio: Height divided by width.
        independent_fraction: The estimated number of independent signs per cell.
    """

    texture: np.ndarray
    end_textures: tuple[np.ndarray, ...]
    aspect_ratio: float
    independent_fraction: float


@dataclass
class Grouping:
    """Cluster ids, one per image, numbered from 0 in order of first appearance.

    Attributes:
        scene: Equal for duplicates of one frame. Each scene belongs to exactly one strip.
        strip: Equal for frames that are connected, directly or transitively, by overlapping seabed.
    """

    scene: list[int]
    strip: list[int]


def inspect_scenes(scenes: list[Scene], is_waterfall: bool | None) -> list[str]:
    """Decode each image, and set its missing masks, `group`, `is_copy` and `is_waterfall`.

    Args:
        scenes: Modified in place. Each must have its `digest` set.
        is_waterfall: The value for every scene, or None to detect it.

    Returns:
        A message for each duplicate whose labels differ from those used.
    """
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as executor:
        results = executor.map(_inspect_scene, scenes)
        hashes = list(track_progress(results, "Reading images", total=len(scenes), unit=" images"))
    # Identical files are merged by digest, since a blank image has no texture to match.
    hash_by_digest = {scene.digest: image_hash for scene, image_hash in zip(scenes, hashes, strict=True)}
    grouping = group_images(list(hash_by_digest.values()))
    frame_ids, strip_ids = (dict(zip(hash_by_digest, ids, strict=True)) for ids in (grouping.scene, grouping.strip))
    strips, strip_by_origin = DisjointSet(range(len(set(grouping.strip)))), dict[str, int]()
    for scene in scenes:
        if match := ROBOFLOW_STEM_PATTERN.fullmatch(scene.path.stem):
            strips.merge(strip_by_origin.setdefault(match[1], strip_ids[scene.digest]), strip_ids[scene.digest])
    group_ids = _assign_cluster_ids(strips)
    for scene in scenes:
        scene.group = group_ids[strip_ids[scene.digest]]
    # An unlabelled image with the name and the seabed of a labelled one is that frame with its labels drawn on.
    frame_by_name = {(scene.group, scene.path.stem): frame_ids[scene.digest] for scene in scenes if scene.instances}
    for scene in scenes:
        if scene.has_no_label_file:
            frame_ids[scene.digest] = frame_by_name.get((scene.group, scene.path.stem), frame_ids[scene.digest])
    _resolve_waterfall_flags(scenes, is_waterfall)
    return mark_duplicates(scenes, [frame_ids[scene.digest] for scene in scenes])


def add_derived_mask(image: np.ndarray, instance: Instance) -> Instance:
    """Return a copy of an instance with a mask estimated from the pixels in and around its box.

    Args:
        image: uint8 [H, W].
        instance: An object with a box in the pixels of `image`.
    """
    size = get_image_size(image)
    x0, y0, x1, y1 = to_pixel_window(expand_box(instance.box, 2 + min(get_box_size(instance.box)) / 2), size)
    left, top, right, bottom = to_pixel_window(instance.box, size)
    box_mask = np.zeros((y1 - y0, x1 - x0), bool)
    box_mask[top - y0 : bottom - y0, left - x0 : right - x0] = True
    mask = Mask.from_pixels(derive_mask(image[y0:y1, x0:x1], box_mask), x0, y0)
    return replace(instance, mask=mask, mask_is_derived=True)


def compute_perceptual_hash(image: np.ndarray) -> PerceptualHash:
    """Compute the hash of one frame for `group_images`.

    Args:
        image: uint8 [H, W], with the along-track direction on axis 0.
    """
    height, width = image.shape
    resized = _resize_one_axis(image.astype(np.float32), height, TEXTURE_COLUMNS)
    signs, valid_mask = _compute_signs(_resize_one_axis(resized, TEXTURE_ROWS, TEXTURE_COLUMNS))
    end_textures = []
    if height != width:
        for end_rows in [resized] if height < width else [resized[:width], resized[-width:]]:
            row_count = max(1, round(TEXTURE_ROWS * len(end_rows) / width))
            end_textures.append(_pack_texture(*_compute_signs(_resize_one_axis(end_rows, row_count, TEXTURE_COLUMNS))))
    valid_count = max(valid_mask.sum(), 1)
    along_track_change_rate = ((signs[1:] != signs[:-1]) & valid_mask[1:]).sum() / valid_count
    across_track_change_rate = ((signs[:, 1:] != signs[:, :-1]) & valid_mask[:, 1:]).sum() / valid_count
    independent_fraction = float(2 * along_track_change_rate * across_track_change_rate)
    return PerceptualHash(_pack_texture(signs, valid_mask), tuple(end_textures), height / width, independent_fraction)


def group_images(hashes: Sequence[PerceptualHash]) -> Grouping:
    """Cluster duplicate frames into scenes, and overlapping frames into strips.

    Args:
        hashes: One result of `compute_perceptual_hash` per image.
    """
    image_count = len(hashes)
    if image_count < 2:
        return Grouping([0] * image_count, [0] * image_count)
    indexed_textures = [(index, image_hash.texture) for index, image_hash in enumerate(hashes)]
    # Resizing to a square gives frames with different aspect ratios different along-track scales.
    if len({image_hash.aspect_ratio for image_hash in hashes}) > 1:
        indexed_textures += [
            (index, texture) for index, image_hash in enumerate(hashes) for texture in image_hash.end_textures
        ]
    scenes, strips = DisjointSet(range(image_count)), DisjointSet(range(image_count))
    for alignment in find_alignments(np.stack([texture for _, texture in indexed_textures]), MIN_STRIP_AGREEMENT):
        first, second = indexed_textures[alignment.first][0], indexed_textures[alignment.second][0]
        independent_fraction = min(hashes[first].independent_fraction, hashes[second].independent_fraction)
        if alignment.agreement * (alignment.cell_count * independent_fraction) ** 0.5 < MIN_STRIP_Z_SCORE:
            continue
        strips.merge(first, second)
        are_whole_frames = max(alignment.first, alignment.second) < image_count
        if are_whole_frames and _is_duplicate(hashes[first], hashes[second], alignment):
            scenes.merge(first, second)
    return Grouping(_assign_cluster_ids(scenes), _assign_cluster_ids(strips))


def _inspect_scene(scene: Scene) -> PerceptualHash:
    image = read_grayscale(scene.path)
    scene.instances = [instance if instance.mask else add_derived_mask(image, instance) for instance in scene.instances]
    scene.is_waterfall = detect_waterfall(image)
    return compute_perceptual_hash(image)


def _resolve_waterfall_flags(scenes: list[Scene], is_waterfall: bool | None) -> None:
    """Apply an 85% majority among frames of one size, since detection fails when the vehicle turns or surfaces."""
    scenes_by_size: dict[Size, list[Scene]] = defaultdict(list)
    for scene in scenes:
        scenes_by_size[scene.size].append(scene)
    for size_group in scenes_by_size.values():
        waterfall_fraction = (
            np.mean([scene.is_waterfall for scene in size_group]) if is_waterfall is None else float(is_waterfall)
        )
        if not 0.15 < waterfall_fraction < 0.85:
            for scene in size_group:
                scene.is_waterfall = bool(waterfall_fraction > 0.5)


def _resize_one_axis(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Only one axis may change per call: OpenCV disables area averaging if either axis is enlarged."""
    interpolation = cv2.INTER_AREA if height * width < image.size else cv2.INTER_CUBIC
    return cv2.resize(image, (width, height), interpolation=interpolation)


def _create_band_pass_kernel(sigma: float) -> np.ndarray:
    size = 2 * int(np.ceil(4 * sigma)) + 1
    return cv2.getGaussianKernel(size, sigma) - cv2.getGaussianKernel(size, 1.6 * sigma)


def _compute_signs(cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each cell is brighter than its neighborhood, and a mask of the cells that have seabed texture."""
    # Gain is multiplicative, so a band-pass on each axis of the logarithm removes per-row and per-column gain.
    response = cv2.sepFilter2D(
        np.log(cells.clip(0) + 8), -1, _create_band_pass_kernel(1.0), _create_band_pass_kernel(1.5)
    )
    is_flat = cv2.morphologyEx(cells, cv2.MORPH_GRADIENT, np.ones((5, 3), np.uint8)) < 0.5
    # The border of a flat region (padding, or a sonar's fan) is excluded too, since unrelated frames share it.
    valid_mask = (cv2.dilate(is_flat.astype(np.uint8), np.ones((13, 7), np.uint8)) == 0) & (np.abs(response) > 1e-6)
    return (response > 0) & valid_mask, valid_mask


def _pack_texture(signs: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    texture = np.zeros((TEXTURE_ROWS, 2, 2), np.uint64)
    texture[: len(signs), SIGN], texture[: len(valid_mask), VALID] = pack_bits(signs), pack_bits(valid_mask)
    return texture


def _is_duplicate(first: PerceptualHash, second: PerceptualHash, alignment: Alignment) -> bool:
    """Require no shift and agreement in every block, so a frame with a replaced or blanked region is distinct."""
    unshifted_offset = TEXTURE_ROWS - 1 if alignment.is_reversed else 0
    if alignment.agreement < MIN_DUPLICATE_AGREEMENT or alignment.offset != unshifted_offset:
        return False
    reference = first.texture
    aligned = second.texture[:: -1 if alignment.is_reversed else 1, :, :: -1 if alignment.is_mirrored else 1]
    valid_in_both = reference[:, VALID] & aligned[:, VALID]
    mismatches = (reference[:, SIGN] ^ aligned[:, SIGN]) & valid_in_both
    scores = _count_bits_by_block(valid_in_both) - 2 * _count_bits_by_block(mismatches)
    union_counts = _count_bits_by_block(reference[:, VALID] | aligned[:, VALID])
    return bool(np.all((scores >= MIN_BLOCK_AGREEMENT * union_counts) | (union_counts < MIN_CELLS_PER_BLOCK)))


def _count_bits_by_block(bit_plane: np.ndarray) -> np.ndarray:
    """Count the set bits of uint64 [TEXTURE_ROWS, 2] in each block of a 4 x 4 grid."""
    quarter_rows = np.ascontiguousarray(bit_plane).view(np.uint32)
    return np.bitwise_count(quarter_rows).reshape(4, -1, 4).sum(axis=1, dtype=np.int64)


def _assign_cluster_ids(clusters: DisjointSet) -> list[int]:
    id_by_root: dict[int, int] = {}
    return [id_by_root.setdefault(clusters[index], len(id_by_root)) for index in range(len(clusters))]
