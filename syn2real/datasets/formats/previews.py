"""Recognizes the images in a labelled source that are not sonar data: previews, thumbnails and figures."""

import re
from pathlib import Path

from syn2real.datasets.formats.pairing import get_label_stem, normalize_name

PREVIEW_WORDS = r"previews?|thumb(nail)?s?|overlays?|vi[sz]|visuali[sz](ations?|ed)"
# VOC's instance masks repeat the objects of its class masks.
PREVIEW_DIRECTORY_PATTERN = re.compile(
    rf"(.*[ _-])?({PREVIEW_WORDS})([ _-].*)?|.*visualization|segmentationobject(png)?|plots|figures|docs|screenshots",
    re.I,
)
PREVIEW_STEM_PATTERN = re.compile(
    rf"(.*[ _.-])?({PREVIEW_WORDS}|logo|banner|screenshot)|(thumb|preview|screenshot)[ _-].*|folder|cover"
    r"|labels(_correlogram)?|results|confusion_matrix.*|\w+_curve|(train|val)_batch\d+.*",  # Ultralytics' figures
    re.I,
)
LABELME_PREVIEW_FILE = "label_viz.png"  # labelme_export_json writes it beside a copy of the image


def find_previews(source: Path, images: list[Path], label_paths: list[Path]) -> set[Path]:
    """Return the images whose paths mark them as previews, except any that a label file of its own describes.

    Args:
        source: The source directory. Only directory names below it are considered.
        images: The image files under `source`.
        label_paths: The files under `source` that may each label one image.
    """
    export_directories = {path.parent for path in images if path.name == LABELME_PREVIEW_FILE} - {source}
    candidates = {
        path
        for path in images
        if PREVIEW_STEM_PATTERN.fullmatch(path.stem)
        or path.parent in export_directories
        or any(map(PREVIEW_DIRECTORY_PATTERN.fullmatch, path.relative_to(source).parts[:-1]))
    }
    if len(candidates) == len(images):
        return set()
    labelled_paths = {path.parent / get_label_stem(path) for path in label_paths}
    unclaimed_stems = {normalize_name(path.name) for path in labelled_paths}
    unclaimed_stems -= {normalize_name(path.stem) for path in images if path not in candidates}
    return {
        path
        for path in candidates
        if path.with_suffix("") not in labelled_paths and normalize_name(path.stem) not in unclaimed_stems
    }
