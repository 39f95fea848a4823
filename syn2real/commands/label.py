"""`syn2real label`"""

import shutil
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from syn2real.commands.generate import DATASET_OUTPUTS, PREVIEW_FILE, finalize_dataset
from syn2real.console import format_command, print_message, print_warnings, track_progress
from syn2real.datasets.deduplication import add_derived_mask
from syn2real.datasets.formats.agreement import remove_repeated_instances
from syn2real.datasets.formats.coco import is_coco, read_coco
from syn2real.datasets.formats.parsing import normalize_class_name, wrap_parse_errors
from syn2real.datasets.images import read_grayscale
from syn2real.datasets.storage import ANNOTATIONS_FILE, open_synthetic_dataset
from syn2real.errors import InputError
from syn2real.files import PathLike, hash_file, lock_output_directory, read_json
from syn2real.inference.tiled import predict_image
from syn2real.models.loading import load_module
from syn2real.structures.boxes import compute_iou
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene, SceneCollection, count_objects
from syn2real.tracking.registry import load_checkpoint
from syn2real.training.checkpoints import Checkpoint

SAME_OBJECT_IOU = 0.3


def label_dataset(
    source: Path, output_directory: Path, model: PathLike | None, corrections: PathLike | None, min_score: float | None
) -> Path:
    """Write a labelled copy of a synthetic dataset, and return its directory.

    Args:
        source: The synthetic dataset.
        output_directory: Receives the copy.
        model: A detector's checkpoint or registry URI.
        corrections: A COCO file to take the labels from, instead of `model`.
        min_score: The lowest score that becomes a label. By default, the detector's threshold.
    """
    samples = open_synthetic_dataset(source)
    if model and not corrections:
        labelled = label_with_model(samples, load_checkpoint(model, "detector"), output_directory, min_score)
    elif corrections and not model and min_score is None:
        labelled = _import_corrections(samples, Path(corrections), output_directory)
    else:
        raise InputError("label: give either --model, with or without --min_score, or --corrections")
    derived_count = sum(instance.mask_is_derived for scene in labelled.scenes for instance in scene.instances)
    print_message(
        f"{count_objects(labelled.scenes)} objects in {len(labelled.scenes)} images; {derived_count} are model-labelled"
    )
    print_message(f"Dataset: {output_directory / ANNOTATIONS_FILE}\nPreview: {output_directory / PREVIEW_FILE}")
    next_command = format_command("syn2real export", output_directory, "--out", f"{output_directory}-export")
    print_message(f"Next: {next_command} to correct them, or train with --mix")
    return output_directory


def label_with_model(
    samples: SceneCollection, labeller: Checkpoint, directory: Path, min_score: float | None = None
) -> SceneCollection:
    """Write and return a copy of unlabelled samples, with a detector's detections as model-labelled objects.

    Args:
        samples: Sonar chips from an unconditional generator.
        labeller: The detector.
        directory: Receives the copy.
        min_score: The lowest score that becomes a label. By default, the detector's threshold.
    """
    if samples.provenance.get("labels") != "none" or not samples.object_px:
        raise InputError(
            f"{samples.directory}: only the unlabelled sonar chips of a unet or dcgan can be model-labelled"
        )
    if missing := [name for name in samples.classes if name not in labeller.metadata.classes]:
        raise InputError(f"{labeller.name}: was not trained on the class {missing[0]}")
    min_score = labeller.threshold if min_score is None else min_score
    identity = {"samples": samples.compute_fingerprint(), "model": labeller.metadata.run_id, "min_score": min_score}
    with lock_output_directory(directory, "label", identity, [directory / name for name in DATASET_OUTPUTS]):
        detector, scenes = load_module(labeller), []
        scale = labeller.settings.dataset.object_px / samples.provenance["working_px"]
        for scene in track_progress(samples.scenes, "Labelling", unit=" images"):
            detections = predict_image(detector, read_grayscale(scene.path), False, min_score, scale=scale)
            labels = (_to_label(detection, scene, samples.classes) for detection in detections)
            scenes.append(replace(scene, instances=[instance for instance in labels if instance.mask]))
        # The labels depend on the labeller's training scenes, so the leakage check must include those.
        source_scenes = (samples.source_scenes or {}) | labeller.metadata.source_scenes
        inherited_hashes = samples.inherited_hashes | labeller.inherited_hashes
        labelled = replace(samples, scenes=scenes, source_scenes=source_scenes, inherited_hashes=inherited_hashes)
        return _write_copy(labelled, directory, "model-labelled")


def _to_label(detection: Instance, scene: Scene, classes: list[str]) -> Instance:
    mask = detection.mask and Mask.from_pixels(detection.mask.to_array((0, 0, *scene.size)))
    label = classes[0] if len(classes) == 1 else detection.label  # a single-class generator makes only that class
    return Instance(detection.box, label, mask, mask_is_derived=True)


def _import_corrections(samples: SceneCollection, path: Path, directory: Path) -> SceneCollection:
    document = read_json(path)
    if not is_coco(document):
        raise InputError(f"{path}: not a COCO annotation file")
    originals, scenes = {scene.path.absolute(): scene for scene in samples.scenes}, []
    for entry in document["images"] if isinstance(document["images"], list) else []:
        with wrap_parse_errors(path):  # use the dataset's images, not any copies beside the export
            entry["file_name"] = str(samples.directory.absolute() / "images" / PureWindowsPath(entry["file_name"]).name)
    corrected = read_coco(path, document)
    print_warnings(corrected.warnings)
    class_by_normal_form = {normalize_class_name(name): name for name in samples.classes}
    for scene in corrected.scenes:
        if scene.path not in originals:
            raise InputError(f"{path}: lists {scene.path.name} twice, or it is not in {samples.directory}")
        if unknown := [instance.label for instance in scene.instances if instance.label not in class_by_normal_form]:
            raise InputError(f"{path}: class {unknown[0]} is not in {samples.directory}")
        original = originals.pop(scene.path)
        instances = [
            _restore_flags(replace(instance, label=class_by_normal_form[instance.label]), original)
            for instance in remove_repeated_instances(scene.instances)
        ]
        if instances or not scene.has_skipped_labels:  # otherwise it is marked, and so is not empty seabed
            scenes.append(replace(original, instances=instances))
    if not scenes:
        raise InputError(f"{path}: lists no images")
    identity = {"samples": samples.compute_fingerprint(), "corrections": hash_file(path)}
    with lock_output_directory(directory, "label", identity, [directory / name for name in DATASET_OUTPUTS]):
        return _write_copy(
            replace(samples, scenes=sorted(scenes, key=lambda scene: scene.path)), directory, "corrected"
        )


def _restore_flags(instance: Instance, original: Scene) -> Instance:
    """Labelling tools drop our flags and re-encode unedited masks, so only a new object counts as drawn by a person."""
    matches = [other for other in original.instances if compute_iou(other.box, instance.box) > SAME_OBJECT_IOU]
    instance = replace(instance, is_synthetic=any(match.is_synthetic for match in matches))
    if instance.mask is None:
        return add_derived_mask(read_grayscale(original.path), instance)
    return replace(instance, mask_is_derived=any(match.mask_is_derived for match in matches))


def _write_copy(dataset: SceneCollection, directory: Path, label_origin: str) -> SceneCollection:
    (directory / "images").mkdir(exist_ok=True)
    scenes = [
        replace(scene, path=shutil.copyfile(scene.path, directory / "images" / scene.path.name))
        for scene in dataset.scenes
    ]
    copy = replace(
        dataset, scenes=scenes, directory=directory, provenance=dataset.provenance | {"labels": label_origin}
    )
    finalize_dataset(copy)
    return copy
