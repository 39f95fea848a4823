"""`syn2real export`"""

from pathlib import Path

from syn2real.commands.predict import get_inference_metadata
from syn2real.config import ExportFormat
from syn2real.console import format_command, print_message, print_warnings
from syn2real.datasets.archives import extract_archives
from syn2real.datasets.formats.export import ARCHIVE_WRITERS, write_archive
from syn2real.datasets.formats.predictions import IMAGE_INDEX_FILE, read_predictions
from syn2real.datasets.sources import read_sources
from syn2real.datasets.splits import has_named_splits
from syn2real.datasets.storage import open_dataset
from syn2real.errors import InputError
from syn2real.files import MANIFEST_PREFIX, PathLike, hash_file, lock_output_directory, read_json
from syn2real.inference.onnx import write_onnx
from syn2real.models.diffusers_export import write_pipeline
from syn2real.models.diffusion import UnconditionalDiffusion
from syn2real.models.inpainting import InpaintingDiffusion
from syn2real.models.loading import load_module
from syn2real.models.mask_rcnn import MaskRCNN
from syn2real.structures.scenes import SceneCollection, count_objects
from syn2real.tracking.registry import load_checkpoint
from syn2real.training.checkpoints import Checkpoint

MODEL_FORMATS = {"detector": "onnx", "generator": "diffusers"}


def export_source(source: PathLike, output_directory: Path, export_format: ExportFormat | None) -> Path:
    """Export a model or labels, and return the path of the result.

    Args:
        source: A dataset, an output directory of `predict`, or a model's checkpoint or registry URI.
        output_directory: Receives the file.
        export_format: By default onnx for a detector, diffusers for a generator, and coco otherwise.
    """
    is_model = str(source).startswith("models:") or Path(source).suffix == ".ckpt"
    checkpoint = load_checkpoint(source, None) if is_model else None
    formats = [MODEL_FORMATS[checkpoint.metadata.kind]] if checkpoint else list(ARCHIVE_WRITERS)
    if export_format not in (None, *formats):
        raise InputError(
            f"{source}: a detector is exported as onnx, a generator as diffusers, and labels as coco or yolo, "
            f"not as {export_format}"
        )
    if checkpoint:
        return (_export_detector if formats == ["onnx"] else _export_generator)(checkpoint, output_directory)
    return _export_labels(Path(source), output_directory, export_format or "coco")


def _export_generator(checkpoint: Checkpoint, directory: Path) -> Path:
    generator, path = load_module(checkpoint), directory / "pipeline"
    if type(generator) not in (InpaintingDiffusion, UnconditionalDiffusion):
        raise InputError(f"{checkpoint.name}: only the built-in diffusion models can be exported")
    with lock_output_directory(directory, "export-diffusers", {"model": checkpoint.id}, [path]):
        write_pipeline(generator, path)
    print_message(
        f"Pipeline: {path}\nLoad it with DiffusionPipeline.from_pretrained({str(path)!r}, trust_remote_code=True)"
    )
    return path


def _export_detector(checkpoint: Checkpoint, directory: Path) -> Path:
    detector, path = load_module(checkpoint), directory / "detector.onnx"
    if not isinstance(detector, MaskRCNN) or detector.architecture == "resnet50_fpn":
        raise InputError(f"{checkpoint.name}: only the dense or small detector can be exported")
    metadata = get_inference_metadata(checkpoint)
    with lock_output_directory(directory, "export-onnx", {"model": checkpoint.id}, [path]):
        write_onnx(detector, metadata, path)
    print_message(
        f"Detector: {path}\nNext: {format_command('syn2real predict IMAGES', '--model', path, '--out', 'contacts')}"
    )
    return path


def _export_labels(source: Path, directory: Path, export_format: str) -> Path:
    path, job_name = (
        directory / f"{export_format}.zip",
        "export" if export_format == "coco" else f"export-{export_format}",
    )
    with extract_archives() as extract:
        dataset = _read_labels(directory_or_file := extract(source), is_extracted=directory_or_file != source)
        print_warnings([extract.restore_paths(warning) for warning in dataset.warnings])
        with lock_output_directory(directory, job_name, {"samples": dataset.compute_fingerprint()}, [path]):
            write_archive(dataset, export_format, path)
    print_message(f"{count_objects(dataset.scenes)} objects in {len(dataset.scenes)} images: {path}")
    if export_format == "yolo" and not dataset.get_split("validation"):
        print_message("There is no validation split, so `val` in data.yaml repeats the training images")
    if dataset.source_scenes:
        next_command = format_command(
            "syn2real label", source, "--corrections", "FILE.json", "--out", f"{source}-corrected"
        )
        print_message(f"Next: correct it, export it as COCO, then {next_command}")
    return path


def _read_labels(source: Path, is_extracted: bool) -> SceneCollection:
    if (source / f"{MANIFEST_PREFIX}predict.json").exists():
        dataset = read_predictions(source)
        for scene in dataset.scenes if is_extracted else []:
            if not scene.path.resolve().is_relative_to(source.resolve()):
                raise InputError(f"{source}: names {scene.path}, which is outside the archive")
        _check_predicted_images(dataset, source / IMAGE_INDEX_FILE)
    elif stored := open_dataset(source, allow_changed_images=False):
        dataset = stored
    else:
        dataset = read_sources([source])
        for scene in dataset.scenes if has_named_splits(dataset.scenes) else []:
            scene.split = scene.named_split or "train"
    if not dataset.scenes:
        raise InputError(f"{source}: contains no images")
    return dataset


def _check_predicted_images(dataset: SceneCollection, index_path: Path) -> None:
    """Set each scene's digest, and refuse an image that is not the one on which its boxes were predicted."""
    for scene, entry in zip(dataset.scenes, read_json(index_path)["images"], strict=True):
        scene.digest = hash_file(scene.path)
        # Releases before 0.8 stored no digest. Frames are recorded by relative path, and are written by `predict`.
        is_newer = Path(entry["path"]).is_absolute() and scene.path.stat().st_mtime > index_path.stat().st_mtime
        if entry["digest"] != scene.digest if "digest" in entry else is_newer:
            raise InputError(f"{scene.path}: has changed since its contacts were found; repeat predict")
