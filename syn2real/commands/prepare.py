"""`syn2real prepare`"""

import csv
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pooch

from syn2real.config import DatasetSettings, Settings
from syn2real.console import format_command, print_message, print_warnings
from syn2real.datasets.archives import ArchiveExtractor, extract_archives
from syn2real.datasets.formats.predictions import escape_csv_formula
from syn2real.datasets.images import get_relative_names, write_png
from syn2real.datasets.loading import (
    apply_settings,
    check_splits_have_objects,
    get_preparation_settings,
    open_real_dataset,
    split_dataset,
)
from syn2real.datasets.santos import ARCHIVES, fetch_santos
from syn2real.datasets.simulated import write_simulated_dataset
from syn2real.datasets.sources import read_sources
from syn2real.datasets.splits import has_named_splits
from syn2real.datasets.storage import ANNOTATIONS_FILE, get_source_name, open_dataset, save_dataset
from syn2real.files import hash_value, lock_output_directory, mark_output_directory, read_text, write_atomically
from syn2real.structures.scenes import Scene, SceneCollection
from syn2real.survey.reader import read_pixel_sizes
from syn2real.transforms.crops import write_chips
from syn2real.visualization.summary import describe_dataset, draw_contact_sheet

SUMMARY_DIRECTORY, SUMMARY_FILE, CONTACT_SHEET_FILE = "summary", "summary.txt", "contact_sheet.png"
FILE_STATUSES_FILE = "files.csv"


def prepare_dataset(
    sources: list[Path], output_directory: Path, settings: DatasetSettings, test_sources: list[Path], resplit: bool
) -> Path:
    """Write a prepared dataset, and return its directory.

    Args:
        sources: Labelled sources, or the names of built-in ones.
        output_directory: Receives the dataset.
        settings: How to split it.
        test_sources: Sources assigned entirely to the test split.
        resplit: Whether to ignore the splits that the sources name.
    """
    _write_dataset(sources, output_directory, settings, test_sources, resplit)
    print_message(f"Dataset: {output_directory / ANNOTATIONS_FILE}")
    print_message(f"Objects: {output_directory / SUMMARY_DIRECTORY / CONTACT_SHEET_FILE}")
    print_message(f"Next: {format_command('syn2real run', output_directory)} --out runs/first")
    return output_directory


def load_real_dataset(
    sources: list[Path], output_directory: Path, settings: Settings, test_sources: Sequence[Path] = ()
) -> tuple[SceneCollection, Settings]:
    """Open a prepared dataset, or else prepare the sources.

    Args:
        sources: One prepared dataset, SUIM, or any labelled sources.
        output_directory: Receives the dataset if it needs preparing.
        settings: How to split it, and which subset to select.
        test_sources: Sources assigned entirely to the test split.

    Returns:
        The selected scenes, and `settings` with the values that the prepared dataset fixes.
    """
    dataset = open_real_dataset([*sources, *test_sources]) or _write_dataset(
        sources, output_directory, settings.dataset, test_sources, False
    )
    dataset, dataset_settings = apply_settings(dataset, settings.dataset, sources)
    return dataset, replace(settings, dataset=dataset_settings)


def _resolve_source(source: Path, temporary_directory: Path, settings: DatasetSettings) -> Path:
    """Return the directory of a built-in source. An existing path takes precedence over a built-in name."""
    if str(source) == "simulated" and not source.exists():
        return write_simulated_dataset(temporary_directory, settings.simulated_scenes)
    if source.as_posix() in ("santos", *(f"santos/{year}" for year in ARCHIVES)) and not Path("santos").exists():
        return fetch_santos(Path(pooch.os_cache("syn2real"))).parent / source
    return source


def _write_dataset(
    sources: list[Path], directory: Path, settings: DatasetSettings, test_sources: Sequence[Path], resplit: bool
) -> SceneCollection:
    summary_path = directory / SUMMARY_DIRECTORY / SUMMARY_FILE
    with extract_archives() as extract:
        resolved = (
            [extract(_resolve_source(path, extract.temporary_directory, settings)) for path in paths]
            for paths in (sources, test_sources)
        )
        dataset = read_sources(*resolved)
        dataset.source_names = [get_source_name(source) for source in (*sources, *test_sources)]
        dataset.preparation_settings = get_preparation_settings(settings)
        identity = {
            "dataset": dataset.compute_fingerprint(),
            "classes": dataset.classes,
            **dataset.preparation_settings,
        }
        if keeps_named_splits := has_named_splits(dataset.scenes) and not resplit:
            identity["choice of splits"] = hash_value([scene.named_split for scene in dataset.scenes])
        output_paths = [directory / name for name in (ANNOTATIONS_FILE, "images", SUMMARY_DIRECTORY)]
        with lock_output_directory(directory, "prepare", identity, output_paths):
            if not (directory / ANNOTATIONS_FILE).exists():
                read_pixel_sizes(dataset.scenes)
                split_dataset(dataset, settings, keeps_named_splits)
                check_splits_have_objects(dataset, sources)
                summary_path.unlink(missing_ok=True)
                save_dataset(
                    write_chips(dataset, directory, settings.chip_px, settings.object_px)
                    if settings.chip_px
                    else _copy_images(dataset, directory)
                )
            stored = open_dataset(directory)
            assert stored
            if not summary_path.exists():
                warnings = [extract.restore_paths(warning) for warning in dataset.warnings + stored.warnings]
                _write_file_statuses(dataset, extract, mark_output_directory(summary_path.parent) / FILE_STATUSES_FILE)
                _write_summary(stored, dataset.scenes, warnings, summary_path)
    counts, _, warning_lines = read_text(summary_path).partition("\n\n")
    print_message(counts)
    print_warnings(warning_lines.splitlines(), f", in {summary_path}")
    return stored


def _copy_images(dataset: SceneCollection, directory: Path) -> SceneCollection:
    dataset.directory = directory
    for scene, name in zip(dataset.scenes, get_relative_names([scene.path for scene in dataset.scenes]), strict=True):
        (directory / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        scene.path = shutil.copyfile(scene.path, directory / "images" / name)
    return dataset


def _write_file_statuses(dataset: SceneCollection, extract: ArchiveExtractor, path: Path) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(("file", "status", "reason"))
        for file_path, (status, reason) in dataset.file_statuses.items():
            writer.writerow((escape_csv_formula(extract.restore_paths(str(file_path)), "./"), status, reason))


def _write_summary(stored: SceneCollection, source_scenes: list[Scene], warnings: list[str], path: Path) -> None:
    write_png(path.parent / CONTACT_SHEET_FILE, draw_contact_sheet(stored))
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            "\n".join([*describe_dataset(stored, source_scenes), "", *warnings, ""]), "utf-8", "replace"
        )
