"""The built-in dataset: simulated side-scan scenes, written as an ordinary COCO directory."""

from pathlib import Path

import numpy as np

from syn2real.console import track_progress
from syn2real.datasets.formats.coco import build_coco_annotations, build_coco_index
from syn2real.datasets.images import write_png
from syn2real.files import write_json
from syn2real.sonar.simulator import CLASSES, simulate_scene
from syn2real.structures.boxes import get_image_size
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene


def write_simulated_dataset(output_directory: Path, scene_count: int, seed: int = 0) -> Path:
    """Simulate scenes with 0 to 5 objects each, so about one in six is empty.

    Args:
        output_directory: Receives the PNG files and annotations.json, and is returned.
        scene_count: The number of scenes.
        seed: Each scene depends only on this and its index, not on `scene_count`.
    """
    scenes = []
    for index in track_progress(range(scene_count), "Simulating", unit=" scenes"):
        rng = np.random.default_rng([seed, index])
        simulated = simulate_scene(rng, objects=int(rng.integers(6)))
        path = output_directory / f"simulated_{index:05}.png"
        write_png(path, simulated.image)
        instances = [
            Instance(mask.extent, CLASSES[label], mask)
            for label, pixels in zip(simulated.labels, simulated.masks, strict=True)
            if (mask := Mask.from_pixels(pixels))
        ]
        scenes.append(Scene(path, get_image_size(simulated.image), instances))
    document = build_coco_index(list(CLASSES), scenes, [scene.path.name for scene in scenes])
    document["annotations"] = build_coco_annotations(list(CLASSES), scenes)
    write_json(output_directory / "annotations.json", document)
    return output_directory
