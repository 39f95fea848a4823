"""Converts the Marine Debris dataset's class maps to two COCO directories, for studies/watertank.yaml.

    python experiments/watertank_to_coco.py DIRECTORY_WITH_Images_AND_Masks watertank

The dataset is by Singh and Valdenegro-Toro (arXiv:2108.06800). Each connected region of a class is one object, and
the tank wall class is omitted.
"""

import shutil
import sys
from pathlib import Path

from scipy import ndimage

from syn2real.datasets.formats.coco import build_coco_annotations, build_coco_index
from syn2real.datasets.images import read_grayscale
from syn2real.files import write_json
from syn2real.structures.boxes import get_image_size
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene

CLASSES = [
    *("bottle", "can", "chain", "drink carton", "hook"),
    *("propeller", "shampoo bottle", "standing bottle", "tire", "valve"),
]
MIN_AREA_PX = 30  # smaller regions are annotation noise
# Consecutive frames are correlated, so every third block is held out and a gap is dropped on each side of it.
BLOCK_FRAMES, TEST_BLOCK_STRIDE, GAP_FRAMES = 80, 3, 8


def get_split(image_path: Path) -> str | None:
    """Return "train" or "test" for a frame, or None if it is in a gap.

    Args:
        image_path: A file whose stem ends with a hyphen and the frame number.
    """
    period = BLOCK_FRAMES * TEST_BLOCK_STRIDE
    index = int(image_path.stem.rpartition("-")[2]) % period
    if index < BLOCK_FRAMES:
        return "test"
    return "train" if BLOCK_FRAMES + GAP_FRAMES <= index < period - GAP_FRAMES else None


def read_scene(image_path: Path, class_map_path: Path) -> Scene:
    """Create a scene with one instance per connected region of at least `MIN_AREA_PX` pixels.

    Args:
        image_path: The sonar frame, which is not opened.
        class_map_path: A grayscale image of the same size, whose values are 1-based indices into `CLASSES`.
    """
    class_map, instances = read_grayscale(class_map_path), []
    for class_index, name in enumerate(CLASSES, 1):
        regions, region_count = ndimage.label(class_map == class_index)
        masks = (Mask.from_pixels(regions == region_id) for region_id in range(1, region_count + 1))
        instances += [Instance(mask.extent, name, mask) for mask in masks if mask and mask.values.sum() >= MIN_AREA_PX]
    return Scene(image_path, get_image_size(class_map), instances)


if __name__ == "__main__":
    source_directory, output_directory = map(Path, sys.argv[1:])
    for split in ("train", "test"):
        image_paths = [path for path in sorted(source_directory.glob("Images/*.png")) if get_split(path) == split]
        scenes = [read_scene(path, source_directory / "Masks" / path.name) for path in image_paths]
        document = build_coco_index(CLASSES, scenes, [path.name for path in image_paths])
        document["annotations"] = build_coco_annotations(CLASSES, scenes)
        write_json(output_directory / split / "annotations.json", document)
        for path in image_paths:
            shutil.copyfile(path, output_directory / split / path.name)
