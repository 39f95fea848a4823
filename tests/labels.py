"""Builds small labelled sources in the working directory."""

import base64
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from syn2real.datasets.sources import read_sources

SIZE, BOX, YOLO_ROW = (96, 64), (20, 10, 40, 26), "0 0.3125 0.28125 0.208333333 0.25"
CLASS_NAMES_FILE = {"classes.txt": "mine\n"}


def create_speckle(seed, size=SIZE):
    return np.random.default_rng(seed).integers(30, 200, size[::-1], np.uint8)


def create_mask(box=BOX):
    pixels = np.zeros(SIZE[::-1], np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    return pixels


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def create_coco(file_name="a.png", name="mine", extra_annotations=(), **fields):
    annotation = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [20, 10, 20, 16]}
    return {
        "images": [{"id": 1, "file_name": file_name}],
        "categories": [{"id": 1, "name": name}],
        "annotations": [annotation | changes for changes in (fields, *extra_annotations)],
    }


def create_labelme(*shapes, **fields):
    rectangle = {"label": "mine", "shape_type": "rectangle", "points": [BOX[:2], BOX[2:]]}
    return {"shapes": [rectangle | changes for changes in shapes or [{}]], "imagePath": "a.png", **fields}


def write_files(files, directory="source"):
    """Write path -> text, bytes, JSON or pixels. None stands for speckle, which differs for each path."""
    for index, (name, content) in enumerate(files.items()):
        (path := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
        if content is None or isinstance(content, np.ndarray):
            Image.fromarray(create_speckle(index) if content is None else content).save(path)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return Path(directory)


def read_files(files):
    return read_sources([write_files(files)])


def get_boxes(dataset):
    return [
        (instance.label, tuple(round(value, 3) for value in instance.box))
        for scene in dataset.scenes
        for instance in scene.instances
    ]
