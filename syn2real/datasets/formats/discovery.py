"""Reads one labelled source, and accounts for each of its files: used, ignored as harmless, or not understood."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from syn2real.datasets.formats.agreement import (
    find_unmatched,
    labels_agree,
    match_by_overlap,
    remove_repeated_instances,
)
from syn2real.datasets.formats.class_names import ClassNames, find_class_names, is_names_file
from syn2real.datasets.formats.coco import is_coco, read_coco
from syn2real.datasets.formats.cvat import is_cvat, read_cvat
from syn2real.datasets.formats.image_folder import is_image_folder_metadata, read_image_folder_metadata
from syn2real.datasets.formats.labelme import extract_embedded_image, is_labelme, read_labelme
from syn2real.datasets.formats.masks import LABELMAP_FILE, MaskPalette, find_masks, looks_like_mask
from syn2real.datasets.formats.pairing import ImageIndex, ImageLocator, get_label_stem, normalize_name
from syn2real.datasets.formats.parsing import read_xml
from syn2real.datasets.formats.previews import find_previews
from syn2real.datasets.formats.split_names import parse_split_name, read_named_splits
from syn2real.datasets.formats.unread import find_labels_beside, may_hold_labels
from syn2real.datasets.formats.voc import is_voc, read_voc
from syn2real.datasets.formats.yolo import YoloReader, find_in_labels_directory
from syn2real.datasets.images import is_image, is_xtf, read_image_size
from syn2real.datasets.inventory import FileStatus, InputFile, list_input_files
from syn2real.datasets.storage import get_dataset_metadata
from syn2real.errors import InputError
from syn2real.files import OUTPUT_SKIP_REASON, SKIP_REASONS, read_json
from syn2real.structures.scenes import Scene, SceneCollection

LabelReader = Callable[[Path, Scene, list[str]], None]  # label path, scene to add instances to, warnings

UNMATCHED_REASON = "no image has that name"
MAX_NAMED_FILES = 5  # in one error message


def read_source(source: Path) -> SceneCollection:
    """Read the labels of every format in a source.

    Args:
        source: A directory, or one annotation file that lists its images.

    Raises:
        InputError: Two files disagree about an image, or an image without labels may have some that were not read.
    """
    return _SourceReader(source).read_dataset()


class _SourceReader:
    def __init__(self, source: Path) -> None:
        self.source = source
        self.inventory = {file.path: file for file in list_input_files([source])}
        self.files = [
            path for path, file in self.inventory.items() if file.reason not in SKIP_REASONS and path.is_file()
        ]
        self.images = [path for path in self.files if is_image(path)]
        self.warnings: list[str] = []
        self.declared_classes: list[str] = []
        self.is_prepared = False
        self.has_image_list = False  # a file lists the dataset's images, so any other image is not part of it
        self.scenes: dict[Path, Scene] = {}  # by resolved image path
        self.label_paths: dict[Path, Path] = {}  # the file that each of `scenes` was read from
        self.labelme_names: dict[Path, str] = {}  # the image name recorded in each file
        self.voc_names: dict[Path, str] = {}
        self.parse_errors: dict[Path, InputError] = {}
        self.unread_paths: list[Path] = []  # files that may hold labels

    @cached_property
    def class_names(self) -> ClassNames:
        """Read on demand, so that a stray names file cannot affect a format that names its own classes."""
        class_names = find_class_names(self.source, self.files, self.warnings)
        self.declared_classes += class_names.by_index.values()
        for path in class_names.paths:
            self._set_status(path, FileStatus.USED)
        return class_names

    def read_dataset(self) -> SceneCollection:
        self._read_documents()
        if self.source.is_dir():
            self._read_per_image_labels()
            self._add_unlabelled_images()
        elif not self.has_image_list:
            raise self.parse_errors.get(self.source) or InputError(
                f"{self.source}: not a COCO annotation file; for other label formats, specify the directory"
            )
        scenes = self._select_scenes()
        for path in read_named_splits(scenes, self.source, self.files):
            if self.inventory[path].status is FileStatus.IGNORED:
                self._set_status(path, FileStatus.USED)
        for scene in scenes if self.is_prepared else []:  # `prepare` assigned these splits, so they may be reassigned
            scene.named_split = None
        for file in self.inventory.values():
            if file.status is FileStatus.NOT_UNDERSTOOD or file.reason == OUTPUT_SKIP_REASON:
                self.warnings.append(f"{file.path}: skipped: {file.reason}")
        used_classes = {instance.label for scene in scenes for instance in scene.instances}
        undeclared_classes = sorted(used_classes, key=lambda name: (name.isdecimal() and len(name), name))
        classes = list(dict.fromkeys(self.declared_classes + undeclared_classes))
        statuses = {path: (str(file.status), file.reason) for path, file in self.inventory.items()}
        return SceneCollection(classes, scenes, warnings=self.warnings, file_statuses=statuses)

    def _set_status(self, path: Path, status: FileStatus, reason: str = "") -> None:
        self.inventory[path] = InputFile(path, status, reason)

    def _add_unread(self, path: Path, reason: str) -> None:
        self._set_status(path, FileStatus.NOT_UNDERSTOOD, reason)
        self.unread_paths.append(path)

    def _read_documents(self) -> None:
        """Read the files that list images, and note those that describe one image each."""
        # A file that the user names may refer to any image. A directory of only annotations refers to its parent's.
        root = None if self.source.is_file() else self.source if self.images else self.source.absolute() / ".."
        locator = ImageLocator(root, ImageIndex(self.images))
        for path in self.files:
            suffix, dataset = path.suffix.lower(), None
            try:
                document = read_json(path) if suffix == ".json" else None
                xml_root = read_xml(path) if suffix == ".xml" else None
            except InputError as error:
                self.parse_errors[path] = error
                continue
            if metadata := get_dataset_metadata(document):
                self.is_prepared = True
                if metadata.get("drew_on"):
                    raise InputError(
                        f"{path}: is synthetic, so it must not be split or evaluated; pass it to `train --mix`"
                    )
            if document and is_coco(document):
                dataset = read_coco(path, document, locator=locator)
            elif document and is_labelme(document):
                self.labelme_names[path] = str(document.get("imagePath", ""))
            elif xml_root is not None and is_cvat(xml_root):
                dataset = read_cvat(path, xml_root, locator)
            elif xml_root is not None and is_voc(xml_root):
                self.voc_names[path] = (xml_root.findtext("filename") or "").strip()
            elif suffix == ".jsonl" and is_image_folder_metadata(path):
                dataset = read_image_folder_metadata(path, locator, lambda: self.class_names)
            if dataset:
                self.has_image_list = True
                self.declared_classes += dataset.classes
                self.warnings += dataset.warnings
                self._set_status(path, FileStatus.USED)
                for scene in dataset.scenes:
                    scene.named_split = scene.named_split or parse_split_name(path.stem)
                    self._add_scene(scene, path)

    def _read_per_image_labels(self) -> None:
        """Read LabelMe, VOC, YOLO and mask files. Where they agree, the first in that order is used."""
        text_files = [path for path in self.files if path.suffix.lower() == ".txt"]
        image_paths = {path.with_suffix("") for path in self.images}
        text_files = [
            path
            for path in text_files
            if not is_names_file(path) or (path.with_suffix("") in image_paths and may_hold_labels(path, path, set()))
        ]
        label_files = [*self.labelme_names, *self.voc_names, *text_files]
        previews = find_previews(self.source, self.images, label_files)
        previews = {path for path in previews if path.resolve() not in self.scenes}
        self._ignore_images(previews, "a preview or figure")
        labelled_paths = {path.parent / get_label_stem(path) for path in label_files}
        # An image with labels of its own is not a mask, regardless of its directory's name.
        mask_pairs, masks = find_masks(
            self.source,
            self.images,
            lambda path: path.with_suffix("") in labelled_paths or path.resolve() in self.scenes,
        )
        self.images = [path for path in self.images if path not in masks]
        index = ImageIndex(self.images)

        labelme_pairs = _pair_with_recorded_names(index, self.labelme_names)
        for path in sorted(self.labelme_names.keys() - {label_path for _, label_path in labelme_pairs}):
            if image_path := extract_embedded_image(path):
                labelme_pairs.append((image_path, path))
        self._read_pairs(labelme_pairs, read_labelme)
        self._read_pairs(_pair_with_recorded_names(index, self.voc_names), read_voc)
        yolo_pairs = index.pair_label_files(text_files)
        paired_images = {image_path for image_path, _ in yolo_pairs}
        for image_path in self.images:
            if image_path not in paired_images and (outside_path := find_in_labels_directory(image_path)):
                yolo_pairs.append((image_path, outside_path))
        if yolo_pairs:
            self._read_pairs(yolo_pairs, YoloReader([path for _, path in yolo_pairs], self.class_names).read_labels)
        if mask_pairs:
            mask_paths = [path for _, path in mask_pairs]
            palette = MaskPalette(mask_paths, self.files, self.class_names.by_index, self.warnings)
            self._read_pairs(mask_pairs, palette.read_mask)
            for path in (path for path in self.files if path.name.lower() == LABELMAP_FILE):
                self._set_status(path, FileStatus.USED)

        for path in sorted(masks - {path for _, path in mask_pairs}):
            self._add_unread(path, f"a mask, but {UNMATCHED_REASON}")
        self._find_unread_files()

    def _read_pairs(self, pairs: list[tuple[Path, Path]], read_labels: LabelReader) -> None:
        for image_path, label_path in pairs:
            scene = Scene(image_path, read_image_size(image_path))
            if image_path not in self.inventory:  # embedded in its label file, whose directory names its split
                scene.named_split = next(filter(None, map(parse_split_name, label_path.parts[-2:-4:-1])), None)
            read_labels(label_path, scene, self.warnings)
            self._set_status(label_path, FileStatus.USED)
            self._add_scene(scene, label_path)

    def _add_scene(self, scene: Scene, label_path: Path) -> None:
        """Keep the first reading of each image, and check any other against it."""
        instance_count, scene.instances = len(scene.instances), remove_repeated_instances(scene.instances)
        if repeat_count := instance_count - len(scene.instances):
            self.warnings.append(f"{label_path}: dropped {repeat_count} repeated labels of {scene.path.name}")
        key = scene.path.resolve()
        first, first_path = self.scenes.setdefault(key, scene), self.label_paths.setdefault(key, label_path)
        if first is scene:
            return
        if is_image(label_path) and not is_image(first_path):  # a mask joins touching objects, and may omit some
            agrees = not find_unmatched(scene.instances, first.instances, match_by_overlap, compare_classes=False)
        else:
            agrees = labels_agree(first.instances, scene.instances)
        if not agrees:
            raise InputError(f"{scene.path}: has conflicting labels in {first_path} and {label_path}; remove one")
        first.has_skipped_labels |= scene.has_skipped_labels
        if scene.named_split == "train":  # takes precedence if the image is listed twice
            first.named_split = "train"

    def _find_unread_files(self) -> None:
        image_stems = {normalize_name(name) for path in self.images for name in (path.stem, path.name)}
        for path, file in list(self.inventory.items()):
            if is_xtf(path) and file.status is FileStatus.USED:
                self._set_status(path, FileStatus.NOT_UNDERSTOOD, "a recording, which only predict and --site read")
            elif file.status is FileStatus.USED or file.reason in SKIP_REASONS or (is_image(path) and path.is_file()):
                continue
            elif path in self.labelme_names or path in self.voc_names:
                self._add_unread(path, UNMATCHED_REASON)
            elif error := self.parse_errors.get(path):
                is_named_after_image = normalize_name(get_label_stem(path)) in image_stems
                if may_hold_labels(path, path.relative_to(self.source), image_stems):
                    raise error
                if is_named_after_image or not self.scenes:
                    self._add_unread(path, str(error).removeprefix(f"{path}: "))
            elif may_hold_labels(path, path.relative_to(self.source), image_stems):
                is_text = path.suffix.lower() == ".txt"
                self._add_unread(path, UNMATCHED_REASON if is_text else "not a supported label format")

    def _add_unlabelled_images(self) -> None:
        """Add the images with no label file as seabed, provided that no unread file could describe them."""
        unlabelled = [path for path in self.images if path.resolve() not in self.scenes]
        if self.has_image_list:
            self._ignore_images(set(unlabelled), "no annotation file lists it")
            unlabelled = []
        masks = {path for path in unlabelled if looks_like_mask(path, has_mask_name=False)}
        for path in sorted(masks):
            self._add_unread(path, "a mask, but not in a directory such as masks/")
        unlabelled = [path for path in unlabelled if path not in masks]
        # An unread file that is named after an image also casts doubt on that image's empty label file.
        unread_stems = {normalize_name(get_label_stem(path)) for path in self.unread_paths}
        doubtful_images = unlabelled + [
            scene.path
            for scene in self.scenes.values()
            if not scene.instances and normalize_name(scene.path.stem) in unread_stems
        ]
        if self.unread_paths and doubtful_images:
            raise InputError(
                f"{self.unread_paths[0]}: {self.inventory[self.unread_paths[0]].reason}"
                + (f" (also unread: {_format_paths(self.unread_paths[1:])})" if self.unread_paths[1:] else "")
                + f", and there are no labels for {_format_paths(doubtful_images)}; rename, convert or remove the "
                "unread files, or give each image of empty seabed an empty label file"
            )
        if not (self.scenes or unlabelled):
            example = next((file for file in self.inventory.values() if file.status is FileStatus.NOT_UNDERSTOOD), None)
            raise InputError(
                f"{self.source}: contains no images" + (f"; {example.path}: {example.reason}" if example else "")
            )
        if not self.scenes and (path_beside := find_labels_beside(self.source, unlabelled)):
            raise InputError(
                f"{self.source}: has no labels, but {path_beside} may hold them; specify the parent directory"
            )
        for path in unlabelled:
            self.scenes[path.resolve()] = Scene(path, read_image_size(path), has_no_label_file=True)

    def _ignore_images(self, paths: set[Path], reason: str) -> None:
        paths_by_directory = defaultdict(list)
        for path in sorted(paths):
            self._set_status(path, FileStatus.IGNORED, reason)
            paths_by_directory[path.parent].append(path)
        self.warnings += [f"{_format_paths(group)}: skipped: {reason}" for group in paths_by_directory.values()]
        self.images = [path for path in self.images if path not in paths]

    def _select_scenes(self) -> list[Scene]:
        """Drop the images whose labels were all skipped: they are marked, so they are not empty seabed."""
        scenes = self.scenes.values()
        marked_paths = {scene.path for scene in scenes if scene.has_skipped_labels and not scene.instances}
        self._ignore_images(marked_paths, "none of its labels has an area to learn from")
        return [scene for scene in scenes if scene.path not in marked_paths]


def _pair_with_recorded_names(index: ImageIndex, recorded_names: dict[Path, str]) -> list[tuple[Path, Path]]:
    """Pair by the label file's own name first, since the image name recorded in it is stale after a rename."""
    pairs = index.pair_label_files(recorded_names)
    paired_images, paired_files = {path for path, _ in pairs}, {path for _, path in pairs}
    for label_path, name in recorded_names.items():
        matches = [] if label_path in paired_files else index.find_by_name(name)
        if len(matches) == 1 and matches[0] not in paired_images:
            pairs.append((matches[0], label_path))
    return pairs


def _format_paths(paths: list[Path]) -> str:
    remainder = f" and {len(paths) - MAX_NAMED_FILES} more" if len(paths) > MAX_NAMED_FILES else ""
    return ", ".join(map(str, paths[:MAX_NAMED_FILES])) + remainder
