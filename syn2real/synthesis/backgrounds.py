"""Background images from an unlabeled survey, with candidate objects erased so that they can serve as negatives."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from syn2real.datasets.images import read_grayscale, write_png
from syn2real.files import hash_file
from syn2real.structures.boxes import Box, expand_box, get_box_center, get_image_size, to_pixel_window
from syn2real.structures.scenes import Scene
from syn2real.transforms.preprocessing import PreprocessingConfig

ERASE_MARGIN_PX = 4  # a detection's box may not include the edge of its object
FILL_RADIUS_HEIGHTS = 4  # maximum distance of the rows that fill a box, in box heights
MIN_CLUTTER_SCORE = 0.04  # lower-scoring detections are no more useful as hard negatives than any other blob


def write_backgrounds(
    predicted_scene: Scene, preprocessing: PreprocessingConfig, suspect_score: float, path_prefix: Path
) -> list[Scene]:
    """Write each view of a scene with its candidate objects erased, and return the views as unlabeled scenes.

    Args:
        predicted_scene: A scene whose instances are detections.
        preprocessing: Determines the views.
        suspect_score: Detections with at least this score are erased. Those from `MIN_CLUTTER_SCORE` up to it become
            the scene's `clutter`.
        path_prefix: View N is written to `<path_prefix>_N.png`.
    """
    image, scenes = read_grayscale(predicted_scene.path), []
    for view_index, view in enumerate(
        preprocessing.get_training_views(predicted_scene.size, predicted_scene.is_waterfall, predicted_scene.scale)
    ):
        contacts = [(view.affine.transform_box(instance.box), instance.score) for instance in predicted_scene.instances]
        candidate_boxes = [expand_box(box, ERASE_MARGIN_PX) for box, score in contacts if score >= suspect_score]
        pixels, erased_mask = erase_regions(view.apply(image), candidate_boxes)
        clutter_centers = [
            get_box_center(box)
            for box, score in contacts
            if MIN_CLUTTER_SCORE <= score < suspect_score and view.contains_box(box)
        ]
        clutter = [(round(x, 1), round(y, 1)) for x, y in clutter_centers if not erased_mask[int(y), int(x)]]
        path = path_prefix.with_name(f"{path_prefix.name}_{view_index}.png")
        write_png(path, pixels)
        scene = Scene(path, view.size, [], hash_file(path), background=predicted_scene.digest, clutter=clutter)
        scenes.append(replace(scene, range_span=view.range_span))
    return scenes


def erase_regions(pixels: np.ndarray, boxes: list[Box]) -> tuple[np.ndarray, np.ndarray]:
    """Return a copy of an image with boxes erased, and the boolean mask of the erased pixels.

    Each box is filled from the nearest rows outside all boxes, in the same columns and so at the same range. If there
    are none, it is filled with the mean level.

    Args:
        pixels: Grayscale image with one ping per row.
        boxes: Regions to erase, which may extend beyond the image.
    """
    windows = [to_pixel_window(box, get_image_size(pixels)) for box in boxes]
    result, erased_mask = pixels.copy(), np.zeros(pixels.shape, bool)
    for x0, y0, x1, y1 in windows:
        erased_mask[y0:y1, x0:x1] = True
    mean_level = 0 if erased_mask.all() else pixels[~erased_mask].mean()
    for x0, y0, x1, y1 in windows:
        height = y1 - y0
        first_row = max(0, y0 - FILL_RADIUS_HEIGHTS * height)
        free_rows = first_row + np.flatnonzero(
            ~erased_mask[first_row : y1 + FILL_RADIUS_HEIGHTS * height, x0:x1].any(axis=1)
        )
        nearest_rows = np.sort(free_rows[np.argsort(np.abs(free_rows - (y0 + y1) / 2), kind="stable")[:height]])
        result[y0:y1, x0:x1] = pixels[np.resize(nearest_rows, height), x0:x1] if nearest_rows.size else mean_level
    return result, erased_mask
