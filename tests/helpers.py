"""Constants and helpers that several test modules use."""

import csv
from pathlib import Path

import numpy as np
import torch

from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene
from syn2real.tracking.registry import load_checkpoint

SMOKE_STUDY = Path(__file__).parents[1] / "experiments/studies/smoke.yaml"
SEVEN_MIXES = ["Original", "DDPM", "DDIM", "DDIM+Original", "DDPM+Original", "DDPM+DDIM", "DDPM+DDIM+Original"]


class SideEffectPickle:
    """Creates the file `ran` if it is unpickled without `weights_only`."""

    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def read_csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def load_flat_weights(model):
    """Return the `state_dict` of a checkpoint file or registry URI as one float vector."""
    state_dict = load_checkpoint(model, None).content["state_dict"]
    return torch.cat([value.flatten().float() for value in state_dict.values()])


def create_instance(x, y=0, score=1.0, label="a", **fields):
    """Return an instance with a triangular mask in a 10 x 10 box."""
    mask = Mask.from_pixels(np.tri(10, dtype=bool), x, y)
    return Instance(mask.extent, label, mask, score, **fields)


def create_scenes(*instances_by_scene):
    return [Scene(Path("a.png"), (200, 100), list(instances)) for instances in instances_by_scene]
