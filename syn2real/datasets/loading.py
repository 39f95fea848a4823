"""Loading real data as a split dataset, from a prepared directory or directly from labelled sources."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from syn2real.config import DatasetSettings
from syn2real.console import print_warnings
from syn2real.datasets.deduplication import inspect_scenes
from syn2real.datasets.sources import read_sources
from syn2real.datasets.splits import assign_splits, has_named_splits, keep_named_splits, select_subset
from syn2real.datasets.storage import open_prepared_dataset
from syn2real.datasets.suim import is_suim, read_suim
from syn2real.errors import InputError
from syn2real.structures.scenes import SceneCollection, count_objects

NAMED_SPLITS_KEPT = "The source's own splits were kept, and checked for leaks; `prepare --resplit` assigns new ones"


def load_directory(directory: Path, settings: DatasetSettings) -> tuple[SceneCollection, DatasetSettings]:
    """Load real data without writing anything. Labelled images get the splits that `prepare` would assign.

    Args:
        directory: A prepared dataset, SUIM, or a directory of labelled images.
        settings: How to split the data, and which subset to select.

    Returns:
        The selected scenes, and `settings` with the values that a prepared dataset fixes.
    """
    dataset = open_real_dataset([directory])
    if dataset is None:
        if settings.chip_px:
            raise InputError(
                f"{directory}: dataset.chip_px needs a dataset of chips; write one with `syn2real prepare`"
            )
        dataset = replace(read_sources([directory]), directory=directory)
        dataset.preparation_settings = get_preparation_settings(settings)
        split_dataset(dataset, settings, has_named_splits(dataset.scenes))
        print_warnings(dataset.warnings)
    return apply_settings(dataset, settings, [directory])


def open_real_dataset(sources: list[Path]) -> SceneCollection | None:
    """Open data that is already split, or return None if the sources need preparing.

    Args:
        sources: Opened only if this is exactly one prepared dataset, or SUIM.
    """
    return read_suim(sources[0]) if len(sources) == 1 and is_suim(sources[0]) else open_prepared_dataset(sources)


def get_preparation_settings(settings: DatasetSettings) -> dict[str, object]:
    """Return the settings that cannot change after a dataset is prepared.

    Args:
        settings: The settings that it is prepared with.
    """
    names = ["validation", "test", "waterfall", *(["chip_px", "object_px"] if settings.chip_px else [])]
    return {name: getattr(settings, name) for name in names}


def split_dataset(dataset: SceneCollection, settings: DatasetSettings, keeps_named_splits: bool) -> None:
    """Group the scenes that overlap and assign each group to a split, in place.

    Args:
        dataset: The scenes as read from their sources.
        settings: The split fractions, and whether the images are waterfalls.
        keeps_named_splits: Whether to keep the splits that the sources name.
    """
    dataset.warnings += inspect_scenes(dataset.scenes, settings.waterfall)
    if keeps_named_splits:
        dataset.warnings[:0] = [
            NAMED_SPLITS_KEPT,
            *keep_named_splits(dataset.scenes, settings.validation, settings.test),
        ]
    else:
        assign_splits(dataset.scenes, settings.validation, settings.test)


def apply_settings(
    dataset: SceneCollection, settings: DatasetSettings, sources: Sequence[Path]
) -> tuple[SceneCollection, DatasetSettings]:
    """Select the subset of a split dataset that `settings` specify.

    Args:
        dataset: The split dataset.
        settings: Values that the dataset fixes must equal the dataset's, or be the defaults.
        sources: Where the dataset came from, for error messages.

    Returns:
        The selected scenes, and `settings` with the values that the dataset fixes.
    """
    fixed: dict[str, Any] = {"chip_px": None} | dataset.preparation_settings
    for name, value in fixed.items():
        if getattr(settings, name) not in (value, getattr(DatasetSettings, name)):
            raise InputError(f"{sources[0]}: was prepared with dataset.{name} {value}; prepare it again to change that")
    if dataset.is_chips and settings.metres_per_px and not all(scene.source_scale for scene in dataset.scenes):
        raise InputError(
            f"{sources[0]}: does not record how its chips were resized, so dataset.metres_per_px cannot be applied; "
            "prepare it again"
        )
    settings = replace(settings, **fixed)
    dataset = select_subset(dataset, settings)
    check_splits_have_objects(dataset, sources)
    return dataset, settings


def check_splits_have_objects(dataset: SceneCollection, sources: Sequence[Path]) -> None:
    """Raise InputError unless the training and validation splits both contain objects.

    Args:
        dataset: The split dataset.
        sources: Where the dataset came from, for the error message.
    """
    if not (count_objects(dataset.get_split("train")) and count_objects(dataset.get_split("validation"))):
        raise InputError(
            f"{', '.join(map(str, sources))}: training and validation each need objects, in scenes that do not overlap"
        )
