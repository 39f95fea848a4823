"""Patches that remove work on which no assertion depends. Each takes a `pytest.MonkeyPatch`."""

import os
import shutil
from pathlib import Path

from diffusers import DDPMScheduler
from filelock import FileLock
from matplotlib.figure import Figure

from syn2real.commands import detector_evaluation, prepare, train_generator
from syn2real.datamodules import base, images
from syn2real.datasets.simulated import write_simulated_dataset
from syn2real.files import write_atomically
from syn2real.metrics import generative
from syn2real.models import dense
from syn2real.models.roi_heads import SonarRoIHeads
from syn2real.tracking import sqlite

STORE_TEMPLATE_VARIABLE = "SYN2REAL_TEST_STORE_TEMPLATE"
SIMULATION_CACHE_VARIABLE = "SYN2REAL_TEST_SIMULATION_CACHE"
VALIDATION_EXAMPLES = 4
MAX_NEIGHBOR_CANDIDATES = 8
MAX_PROPOSALS = 12
MAX_DDPM_STEPS = 50


def reduce_evaluation(patch):
    """Evaluate fewer examples, proposals and DDPM steps. Training and the trained weights are unaffected.

    Otherwise evaluation dominates a short run: an untrained detector returns 100 detections with masks for each tile.
    """
    detect_objects, set_timesteps = SonarRoIHeads.detect_objects, DDPMScheduler.set_timesteps

    def detect_in_best_proposals(self, features, proposals, *args):
        return detect_objects(self, features, proposals[:MAX_PROPOSALS], *args)

    patch.setattr(SonarRoIHeads, "detect_objects", detect_in_best_proposals)
    patch.setattr(dense, "PROPOSAL_COUNT", MAX_PROPOSALS)
    patch.setattr(DDPMScheduler, "set_timesteps", lambda self, count: set_timesteps(self, min(count, MAX_DDPM_STEPS)))
    patch.setattr(base, "VALIDATION_EXAMPLES", VALIDATION_EXAMPLES)
    patch.setattr(images, "BACKGROUND_CHIP_COUNT", 40)
    patch.setattr(train_generator, "GRID_PATCH_COUNT", 3)
    find_neighbors = generative.find_nearest_neighbors
    patch.setattr(
        generative,
        "find_nearest_neighbors",
        lambda images, train: find_neighbors(images, train[:MAX_NEIGHBOR_CANDIDATES]),
    )
    for name in ("plot_pd_by_split", "plot_precision_curves"):  # the smoke run draws the real ones
        patch.setattr(detector_evaluation, name, lambda _: Figure((1, 1)))


def reuse_simulated_datasets(patch):
    """Simulate each size of dataset once, in the directory that SIMULATION_CACHE_VARIABLE names."""

    def copy_dataset(directory, scene_count):
        cached_directory = Path(os.environ[SIMULATION_CACHE_VARIABLE], str(scene_count))
        with FileLock(cached_directory.with_suffix(".lock")):
            if not (cached_directory / "annotations.json").exists():  # written last
                write_simulated_dataset(cached_directory, scene_count)
        return Path(shutil.copytree(cached_directory, directory, dirs_exist_ok=True))

    patch.setattr(prepare, "write_simulated_dataset", copy_dataset)


def copy_stores_from_template(patch):
    """Copy new MLflow databases from the file that STORE_TEMPLATE_VARIABLE names, if set. A schema takes seconds."""
    create_database = sqlite.create_database

    def copy_template(database_path):
        if STORE_TEMPLATE_VARIABLE not in os.environ:
            return create_database(database_path)
        if not (template_path := Path(os.environ[STORE_TEMPLATE_VARIABLE])).exists():
            create_database(template_path)
        with write_atomically(database_path) as temporary_path:
            shutil.copyfile(template_path, temporary_path)

    patch.setattr(sqlite, "create_database", copy_template)
