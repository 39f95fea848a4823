"""Merges the user's sources into one dataset."""

from collections.abc import Sequence
from pathlib import Path

from syn2real.console import print_warnings
from syn2real.datasets.formats.agreement import labels_agree
from syn2real.datasets.formats.discovery import read_source
from syn2real.datasets.images import list_pages
from syn2real.datasets.inventory import FileStatus, list_input_files
from syn2real.datasets.suim import is_suim
from syn2real.errors import InputError
from syn2real.files import OUTPUT_SKIP_REASON, hash_file
from syn2real.structures.scenes import Scene, SceneCollection


def read_sources(sources: list[Path], test_sources: Sequence[Path] = ()) -> SceneCollection:
    """Read and merge labeled sources. Classes are matched by name, and classes with no objects are dropped.

    Args:
        sources: COCO files, or directories in any supported label format. Archives must already be extracted.
        test_sources: Further sources, whose scenes are all assigned to the test split.
    """
    if suim := next(filter(is_suim, [*sources, *test_sources]), None):
        raise InputError(f"{suim}: is the SUIM dataset, which only `train` with a unet or dcgan generator accepts")
    datasets = [(source, read_source(source)) for source in [*sources, *test_sources]]
    # True -> a source whose class names are all numeric; False -> a source with text names.
    source_by_is_numeric = {
        all(name.isdecimal() for name in dataset.classes): source for source, dataset in datasets if dataset.classes
    }
    if len(source_by_is_numeric) == 2:
        raise InputError(
            f"{source_by_is_numeric[True]}: has no class names, but {source_by_is_numeric[False]} has; "
            "add a classes.txt"
        )
    scene_by_path: dict[Path, Scene] = {}
    for source, dataset in datasets:
        for scene in dataset.scenes:
            if (page_count := len(list_pages(scene.path))) > 1:
                raise InputError(
                    f"{scene.path}: has {page_count} pages, but a labelled image must have one; "
                    "save each page as its own file"
                )
            scene.digest = hash_file(scene.path)
            merged_scene = scene_by_path.setdefault(scene.path.resolve(), scene)
            if scene.named_split == "train":  # takes precedence if the image is listed twice
                merged_scene.named_split = "train"
            if source in test_sources:
                merged_scene.split = "test"
            if merged_scene is not scene and not labels_agree(merged_scene.instances, scene.instances):
                raise InputError(f"{source}: {scene.path.name} has conflicting labels; specify one label file")
    used_classes = {instance.label for scene in scene_by_path.values() for instance in scene.instances}
    if not used_classes:
        cause = next((f"; {warning}" for _, dataset in datasets for warning in dataset.warnings), "")
        raise InputError(
            f"{', '.join(map(str, sources))}: no objects in COCO, YOLO, LabelMe, VOC or mask labels{cause}"
        )
    declared_classes = dict.fromkeys(name for _, dataset in datasets for name in dataset.classes)
    classes = [name for name in declared_classes if name in used_classes]
    # Sorted by name and digest, so that the splits depend on neither the order nor the location of the sources.
    scenes = sorted(scene_by_path.values(), key=lambda scene: (scene.path.name, scene.digest))
    warnings = [warning for _, dataset in datasets for warning in dataset.warnings]
    if True in source_by_is_numeric:
        classes.sort(key=int)
        warnings.insert(0, f"{source_by_is_numeric[True]}: its classes have numbers for names; classes.txt names them")
    statuses = {path: status for _, dataset in datasets for path, status in dataset.file_statuses.items()}
    return SceneCollection(classes, scenes, warnings=warnings, file_statuses=statuses)


def find_images(inputs: list[Path]) -> list[Path]:
    """List the images and XTF recordings among the inputs, and print what was skipped that might be one.

    Args:
        inputs: Files, which are accepted with any suffix, and directories, which are searched recursively.
    """
    paths: dict[Path, Path] = {}
    for source in inputs:
        files = list_input_files([source])
        skipped = (
            file for file in files if file.status is FileStatus.NOT_UNDERSTOOD or file.reason == OUTPUT_SKIP_REASON
        )
        print_warnings([f"{file.path}: skipped: {file.reason}" for file in skipped])
        used_paths = {file.path.absolute(): file.path for file in files if file.status is FileStatus.USED}
        if not used_paths:
            raise InputError(f"{source}: contains no images")
        paths |= used_paths
    return list(paths.values())
