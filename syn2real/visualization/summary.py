"""The text summary and the contact sheet of a prepared dataset."""

from collections import Counter

import numpy as np
from PIL import Image, ImageDraw

from syn2real.datasets.images import read_grayscale
from syn2real.datasets.splits import subsample_evenly
from syn2real.structures.boxes import get_box_size
from syn2real.structures.scenes import Instance, Scene, SceneCollection
from syn2real.visualization.images import LABEL_COLOR, arrange_grid, draw_close_up

CONTACT_SHEET_COLUMN_COUNT = 8
MAX_CONTACT_SHEET_OBJECTS = 48
MAX_LISTED_IMAGE_SIZES = 4


def describe_dataset(dataset: SceneCollection, source_scenes: list[Scene]) -> list[str]:
    """Return lines of text that summarize the images, classes and splits.

    Args:
        dataset: The prepared dataset.
        source_scenes: The scenes as read from the sources, because `has_no_label_file` is not stored.
    """
    scenes = dataset.scenes
    duplicate_count = sum(scene.is_copy for scene in scenes)
    waterfall_count = sum(scene.is_waterfall for scene in scenes)
    size_counts = Counter(scene.size for scene in scenes).most_common()
    sizes = [f"{count} of {width} x {height}" for (width, height), count in size_counts[:MAX_LISTED_IMAGE_SIZES]]
    if len(size_counts) > MAX_LISTED_IMAGE_SIZES:
        sizes.append(f"and {len(size_counts) - MAX_LISTED_IMAGE_SIZES} other sizes")
    lines = [f"{len(scenes)} images ({duplicate_count} copies, {waterfall_count} waterfalls): {', '.join(sizes)}"]
    unlabeled_count = sum(scene.has_no_label_file for scene in source_scenes)
    if empty_count := sum(not scene.instances for scene in source_scenes):
        lines.append(
            f"  {empty_count - unlabeled_count} are labelled empty, and {unlabeled_count} have no label file; "
            "all count as seabed"
        )
    for class_name in dataset.classes:
        if box_sizes := [get_box_size(instance.box) for _, instance in _list_class_instances(dataset, class_name)]:
            width, height = np.median(box_sizes, axis=0)
            lines.append(f"  class {class_name}: {len(box_sizes)} objects, typically {width:.0f} x {height:.0f} px")
    for split, counts in dataset.summarize_splits().items():
        lines.append(f"  {split}: {counts['objects']} objects in {counts['scenes']} scenes, {counts['groups']} groups")
    if derived_count := sum(instance.mask_is_derived for scene in scenes for instance in scene.instances):
        lines.append(f"  {derived_count} masks are model-labelled: derived from boxes, or predicted")
    return lines


def draw_contact_sheet(dataset: SceneCollection) -> np.ndarray:
    """Draw an RGB grid of labeled close-ups, subsampled evenly from each class.

    Args:
        dataset: A dataset with at least one object. Duplicate scenes are skipped.
    """
    selected, cells = [], []
    for class_name in dataset.classes[:MAX_CONTACT_SHEET_OBJECTS]:
        count_per_class = max(1, MAX_CONTACT_SHEET_OBJECTS // len(dataset.classes))
        selected += subsample_evenly(_list_class_instances(dataset, class_name), count_per_class)
    loaded_path, image = None, np.zeros(0)
    for scene, instance in selected:
        if scene.path != loaded_path:
            loaded_path, image = scene.path, read_grayscale(scene.path)
        close_up = Image.fromarray(draw_close_up(image, instance, LABEL_COLOR))
        ImageDraw.Draw(close_up).text((3, 2), instance.label, LABEL_COLOR, stroke_width=1, stroke_fill="black")
        cells.append(np.asarray(close_up))
    return arrange_grid(cells, CONTACT_SHEET_COLUMN_COUNT)


def _list_class_instances(dataset: SceneCollection, class_name: str) -> list[tuple[Scene, Instance]]:
    return [
        (scene, instance)
        for scene in dataset.scenes
        if not scene.is_copy
        for instance in scene.instances
        if instance.label == class_name
    ]
