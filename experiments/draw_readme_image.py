"""Draws docs/demo.png from the results of `make demo`: python experiments/draw_readme_image.py"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import syn2real
from syn2real.datasets.images import read_grayscale
from syn2real.datasets.storage import open_dataset
from syn2real.inference.tiled import predict_image
from syn2real.models import Detector
from syn2real.visualization.images import arrange_grid, draw_masks, draw_overlay

DEMO_DIRECTORY = Path("runs/demo")
PANEL_PX = 520


def add_title(title: str, image: np.ndarray) -> np.ndarray:
    banner = Image.new("RGB", (image.shape[1], 26), "white")
    ImageDraw.Draw(banner).text((2, 4), title, "black", ImageFont.load_default(16))
    return np.vstack([np.asarray(banner), image])


def main() -> None:
    real, synthetic = open_dataset(DEMO_DIRECTORY / "dataset"), open_dataset(DEMO_DIRECTORY / "synthetic")
    assert real and synthetic, "run `make demo` first"
    detector = syn2real.load_model(DEMO_DIRECTORY / "detector.ckpt")
    assert isinstance(detector, Detector)
    train_scene, test_scene = (
        next(scene for scene in real.get_split(split) if len(scene.instances) >= 4) for split in ("train", "test")
    )
    train_image, test_image = read_grayscale(train_scene.path), read_grayscale(test_scene.path)
    contacts = predict_image(detector, test_image, True, detector.threshold)
    chips = [draw_masks(read_grayscale(scene.path)[16:-16, 16:-16], [], zoom=1) for scene in synthetic.scenes[:4]]
    panels = [
        add_title("A simulated scene, with its labels", draw_overlay(train_image, [], train_scene.instances, PANEL_PX)),
        add_title("Generated objects", arrange_grid(chips, 2)),
        add_title("Detections in an unseen scene", draw_overlay(test_image, contacts, [], PANEL_PX)),
    ]
    gap = np.full((len(panels[0]), 10, 3), 255, np.uint8)
    Image.fromarray(np.hstack([panels[0], gap, panels[1], gap, panels[2]])).save("docs/demo.png", optimize=True)


if __name__ == "__main__":
    main()
