"""`syn2real predict`"""

import os
from collections import Counter
from pathlib import Path

from syn2real.commands.prediction_images import FRAMES_DIRECTORY, OVERLAYS_DIRECTORY, ImageWriter
from syn2real.commands.staging import stage_outputs
from syn2real.commands.survey_prediction import FileResult, SurveyPredictor
from syn2real.console import print_message, print_warnings, track_progress
from syn2real.datasets.formats.predictions import (
    IMAGE_INDEX_FILE,
    MASKS_FILE,
    FileStatusRow,
    write_contacts,
    write_file_statuses,
    write_geojson,
    write_predictions,
)
from syn2real.datasets.images import escape_undecodable_bytes
from syn2real.datasets.inventory import FileStatus, InputFile, list_input_files
from syn2real.errors import InputError
from syn2real.files import PathLike, hash_value, lock_output_directory
from syn2real.inference.onnx import InferenceMetadata, OnnxDetector
from syn2real.inference.threshold import MIN_THRESHOLD
from syn2real.inference.tiled import Predictor
from syn2real.models.loading import load_module
from syn2real.structures.scenes import Contact
from syn2real.survey.reader import SurveyReader
from syn2real.survey.sightings import merge_sightings
from syn2real.tracking.registry import load_checkpoint
from syn2real.training.checkpoints import Checkpoint
from syn2real.visualization.html import render_page, to_data_uri

CONTACTS_FILE, GEOJSON_FILE, REVIEW_FILE, STATUS_FILE = "contacts.csv", "contacts.geojson", "review.html", "files.csv"
PREDICT_OUTPUTS = (
    CONTACTS_FILE,
    GEOJSON_FILE,
    REVIEW_FILE,
    MASKS_FILE,
    IMAGE_INDEX_FILE,
    OVERLAYS_DIRECTORY,
    FRAMES_DIRECTORY,
)
MAX_REVIEW_CONTACTS = 2000  # review.html embeds a chip for each
MAX_PRINTED_FAILURES = 20


def predict_files(
    inputs: list[Path],
    model: PathLike,
    output_directory: Path,
    min_score: float | None,
    contacts_only: bool,
    waterfall: bool | None,
    scale: float | None,
    object_m: float | None,
    crs: str | None,
    contacts_per_km2: float | None,
) -> Path:
    """Write the contacts of every readable input and the status of every file, and return the path of contacts.csv.

    Files that were not searched completely are reported in one InputError, after the results are written.

    Args:
        inputs: Files, or directories of them.
        model: A detector's checkpoint, ONNX file or registry URI.
        output_directory: Receives the results.
        min_score: By default, the detector's fixed threshold if it has one, or else chosen on these inputs.
        contacts_only: Whether to omit review.html, masks and overlays.
        waterfall: Whether plain images are waterfalls. By default as in training, or detected for each image.
        scale: Resize factor to use instead of the detector's own.
        object_m: Size of the median training object in metres.
        crs: Coordinate system of recordings whose navigation is in metres.
        contacts_per_km2: The budget from which that threshold is chosen.
    """
    if min_score is not None and contacts_per_km2 is not None:
        raise InputError("--contacts_per_km2: chooses the threshold, so it cannot be combined with --min_score")
    input_files = _list_inputs(inputs)
    names = _get_names(input_files)
    detector, metadata = _load_detector(model)
    if min_score is None and contacts_per_km2 is None and metadata.has_fixed_threshold:
        min_score = metadata.threshold
    waterfall = metadata.waterfall if waterfall is None else waterfall
    pixel_m = object_m / metadata.object_px if object_m else metadata.metres_per_px
    identity = {
        "model": metadata.run_id,
        "input": hash_value([str(path.resolve()) for path in inputs]),
        # Earlier releases recorded the validation threshold for the default, and their directories stay usable.
        "min_score": metadata.threshold if min_score is None else min_score,
        "contacts_only": contacts_only,
        "waterfall": waterfall,
        "scale": scale,
        "object_m": object_m,
        "crs": crs,
        "contacts_per_km2": contacts_per_km2,
    }
    reader = SurveyReader(metadata.object_px, pixel_m, scale, crs)
    predictor = SurveyPredictor(
        detector, reader, MIN_THRESHOLD if min_score is None else min_score, waterfall, not contacts_only
    )
    # The status file is not among these, so that a call in which every file failed can be repeated with other options.
    output_paths = [output_directory / name for name in PREDICT_OUTPUTS]
    with lock_output_directory(output_directory, "predict", identity, output_paths):
        with stage_outputs(output_directory, "predict", (STATUS_FILE, *PREDICT_OUTPUTS)) as staging_directory:
            paths = [file.path for file in input_files if file.status is FileStatus.USED]
            for path in track_progress(paths, "Predicting"):
                predictor.predict_file(path, names[path])
            print_warnings(reader.warnings, f" in {output_directory / STATUS_FILE}")
            if min_score is None:
                min_score = predictor.choose_threshold(contacts_per_km2)
            messages = _write_results(predictor, min_score, input_files, names, staging_directory, output_directory)
        for message in messages:
            print_message(message)
        if failures := _list_failures(predictor, input_files):
            if (omitted_count := len(failures) - MAX_PRINTED_FAILURES) > 0:
                failures[MAX_PRINTED_FAILURES:] = [f"and {omitted_count} more in {output_directory / STATUS_FILE}"]
            raise InputError("\n".join(failures))
    return output_directory / CONTACTS_FILE


def get_inference_metadata(checkpoint: Checkpoint) -> InferenceMetadata:
    """Return what prediction needs besides the network.

    Args:
        checkpoint: A finished detector.
    """
    metadata = checkpoint.metadata
    assert metadata.object_px
    return InferenceMetadata(
        metadata.run_id,
        checkpoint.threshold,
        checkpoint.settings.dataset.waterfall,
        metadata.metres_per_px,
        metadata.object_px,
        checkpoint.settings.detector.threshold is not None,
    )


def _list_inputs(inputs: list[Path]) -> list[InputFile]:
    for source in inputs:
        if all(file.status is FileStatus.IGNORED for file in list_input_files([source])):
            raise InputError(f"{source}: contains no images")
    return list_input_files(inputs)


def _get_names(input_files: list[InputFile]) -> dict[Path, str]:
    """Name each file relative to the common parent of those searched, so that a README does not rename an image."""
    searched_files = [file for file in input_files if file.status is FileStatus.USED] or input_files
    root = os.path.commonpath([os.path.normpath(file.path.absolute().parent) for file in searched_files])
    return {
        file.path: escape_undecodable_bytes(Path(os.path.relpath(file.path, root)).as_posix()) for file in input_files
    }


def _list_failures(predictor: SurveyPredictor, input_files: list[InputFile]) -> list[str]:
    failures = predictor.failures + [
        f"{file.path}: not processed: {file.reason}; convert it, or move it out of the input"
        for file in input_files
        if file.status is FileStatus.NOT_UNDERSTOOD
    ]
    return [escape_undecodable_bytes(failure).replace("\n", "\\n") for failure in failures]


def _load_detector(model: PathLike) -> tuple[Predictor, InferenceMetadata]:
    if Path(model).suffix.lower() == ".onnx" and not str(model).startswith("models:"):
        detector = OnnxDetector(Path(model))
        return detector, detector.metadata
    checkpoint = load_checkpoint(model, "detector")
    return load_module(checkpoint), get_inference_metadata(checkpoint)


def _write_results(
    predictor: SurveyPredictor,
    min_score: float,
    input_files: list[InputFile],
    names: dict[Path, str],
    directory: Path,
    final_directory: Path,
) -> list[str]:
    """Write the contacts from `min_score` to `directory`, and return messages that refer to `final_directory`."""
    contacts = merge_sightings([contact for contact in predictor.contacts if contact.instance.score >= min_score])
    best = sorted(contacts, key=lambda contact: -contact.instance.score)[:MAX_REVIEW_CONTACTS]
    image_writer = ImageWriter(predictor.reader, directory, min_score, best)
    for result in track_progress(predictor.files, "Drawing", leave=False) if predictor.with_masks else ():
        image_writer.write_file(result)
    write_file_statuses(directory / STATUS_FILE, _build_status_rows(predictor.files, input_files, names, contacts))
    if all(result.errors and not result.frames for result in predictor.files):
        return []  # an empty contacts.csv would suggest a clear seabed
    failures = _list_failures(predictor, input_files)
    file_count = sum(file.status is not FileStatus.IGNORED for file in input_files)
    summary = f"{len(contacts)} contacts from score {min_score:.2f} in {file_count} file{'s' * (file_count != 1)}"
    summary += f", {len(failures)} of them faulty" if failures else ""
    if None not in predictor.areas_m2 and (area_km2 := sum(filter(None, predictor.areas_m2)) / 1e6):
        sighting_count = sum(contact.sightings for contact in contacts)
        summary += f", which is {sighting_count / area_km2:,.0f} a km² of the {area_km2:.3g} km² searched"
    write_contacts(directory / CONTACTS_FILE, contacts)
    messages = [f"{summary}: {final_directory / CONTACTS_FILE}"]
    if ignored_count := len(input_files) - file_count:
        messages.append(f"{ignored_count} ignored, such as labels or documents: {final_directory / STATUS_FILE}")
    if predictor.has_navigation:
        write_geojson(directory / GEOJSON_FILE, contacts)
        located_count = sum(contact.measurement.latitude is not None for contact in contacts)
        messages.append(f"{located_count} have a position: {final_directory / GEOJSON_FILE}")
    if predictor.with_masks:
        write_predictions(directory, predictor.detector.classes, image_writer.scenes)
        page = {"summary": summary, "contacts": image_writer.attach_chips(), "total": len(contacts)}
        page |= {"failures": failures, "warnings": list(map(escape_undecodable_bytes, predictor.reader.warnings))}
        render_page(directory / REVIEW_FILE, "review.html", to_data_uri=to_data_uri, **page)
        messages.append(f"Next: open {final_directory / REVIEW_FILE}; a lower --min_score misses fewer objects")
    return messages


def _build_status_rows(
    results: list[FileResult], input_files: list[InputFile], names: dict[Path, str], contacts: list[Contact]
) -> list[FileStatusRow]:
    count_by_image = Counter(contact.image for contact in contacts)
    rows = {file.path: FileStatusRow(names[file.path], file.status, None, file.reason) for file in input_files}
    for result in results:
        status = FileStatus.USED if not result.errors else "partly used" if result.frames else "failed"
        images = {contact.image for frame in result.frames for contact in frame.contacts}
        contact_count = None if status == "failed" else sum(count_by_image[image] for image in images)
        reason = "; ".join(message.removeprefix(f"{result.path}: ") for message in result.errors + result.warnings)
        rows[result.path] = FileStatusRow(result.name, status, contact_count, reason)
    return list(rows.values())
