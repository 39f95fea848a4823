"""Chooses which duplicate of a frame to use, without losing an object that only another duplicate has."""

from collections import defaultdict

import cv2
import numpy as np

from syn2real.datasets.formats.agreement import find_unmatched, match_by_overlap
from syn2real.datasets.images import read_grayscale
from syn2real.structures.boxes import Affine, to_pixel_window
from syn2real.structures.scenes import Scene

MIN_PATCH_CORRELATION = 0.5  # below this, the two images differ where an object is


def mark_duplicates(scenes: list[Scene], frame_ids: list[int]) -> list[str]:
    """Set `is_copy` on all but one scene of each frame. Scenes with objects are preferred, then larger ones.

    That scene gains the objects that only its duplicates have. A duplicate whose pixels differ at such an object is
    a different image, and is kept.

    Args:
        scenes: Modified in place.
        frame_ids: One per scene, equal for scenes that show the same frame.

    Returns:
        A message for each duplicate whose labels differ from those used.
    """
    scenes_by_frame: dict[int, list[Scene]] = defaultdict(list)
    for scene, frame_id in zip(scenes, frame_ids, strict=True):
        scenes_by_frame[frame_id].append(scene)
    warnings = []
    for duplicates in scenes_by_frame.values():
        primary = max(
            duplicates, key=lambda scene: (bool(scene.instances), scene.size[0] * scene.size[1], scene.digest)
        )
        for scene in duplicates:
            scene.is_copy = scene is not primary
            if scene.is_copy and primary.instances and not scene.has_no_label_file:
                warnings += _merge_labels(primary, scene)
    return warnings


def _merge_labels(primary: Scene, duplicate: Scene) -> list[str]:
    prefix = f"{duplicate.path}: shows the same frame as {primary.path}, but"
    if not duplicate.instances:
        return [f"{prefix} is labelled empty; used the latter's labels"]
    image, other_image = read_grayscale(primary.path), read_grayscale(duplicate.path)
    affine, aligned_image = _align_images(image, other_image)
    instances = [instance.apply_affine(affine) for instance in duplicate.instances]
    missing = find_unmatched(instances, primary.instances, match_by_overlap, compare_classes=False)
    for instance in missing:
        x0, y0, x1, y1 = to_pixel_window(instance.box, primary.size)
        if _correlate(image[y0:y1, x0:x1], aligned_image[y0:y1, x0:x1]) < MIN_PATCH_CORRELATION:
            duplicate.is_copy = False
            return [f"{prefix} differs at one of its objects; used both"]
    if missing:
        primary.instances = [*primary.instances, *missing]
        return [f"{prefix} has {len(missing)} objects that the latter lacks; added them to it"]
    if len(instances) != len(primary.instances) or find_unmatched(instances, primary.instances, match_by_overlap):
        return [f"{prefix} its objects differ in number or class; used the latter's labels"]
    return []


def _align_images(image: np.ndarray, other_image: np.ndarray) -> tuple[Affine, np.ndarray]:
    """Return the resize and flips that map `other_image` onto `image`, and its pixels after them."""
    (height, width), (other_height, other_width) = image.shape, other_image.shape
    resized = cv2.resize(other_image, (width, height), interpolation=cv2.INTER_LINEAR)
    flips = [(1, 1), (-1, 1), (1, -1), (-1, -1)]
    x_sign, y_sign = min(flips, key=lambda signs: cv2.absdiff(image, resized[:: signs[1], :: signs[0]]).var())
    affine = Affine(
        x_sign * width / other_width, y_sign * height / other_height, width * (x_sign < 0), height * (y_sign < 0)
    )
    return affine, resized[::y_sign, ::x_sign]


def _correlate(first: np.ndarray, second: np.ndarray) -> float:
    """Two flat patches count as equal."""
    if not (np.ptp(first) and np.ptp(second)):
        return float(np.ptp(first) == np.ptp(second))
    return float(np.corrcoef(first.ravel(), second.ravel())[0, 1])
