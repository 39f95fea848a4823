"""Detection of contacts in survey files, frame by frame. It writes nothing."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from syn2real.config import DEFAULT_CONTACTS_PER_KM2
from syn2real.console import track_progress
from syn2real.errors import InputError, format_error
from syn2real.files import hash_file
from syn2real.inference.threshold import choose_threshold, estimate_area_m2
from syn2real.inference.tiled import Predictor, group_overlapping_detections, predict_image, predict_mosaic
from syn2real.sonar.intensity import find_surveyed_pixels
from syn2real.sonar.processing import detect_waterfall
from syn2real.structures.boxes import Affine, get_box_center, get_image_size
from syn2real.structures.scenes import Contact, Instance, Scene
from syn2real.survey.frames import Frame
from syn2real.survey.reader import ASSUMED_OBJECT_M, SurveyReader

MAX_STRIP_PIXELS = 32_000_000  # at working scale; a larger plain image is searched in horizontal strips
MAX_FRAME_ERRORS = 20  # after which the rest of a file is not tried


@dataclass(frozen=True)
class FrameResult:
    """The detections in one frame.

    Attributes:
        index: The frame's index in `Survey.frames`.
        name_suffix: The frame's own.
        scene: The frame's size and its detections, in its pixels. The digest is set only for an image's first page.
        contacts: One for each detection, in the same order, before any merging.
    """

    index: int
    name_suffix: str
    scene: Scene
    contacts: list[Contact]


@dataclass
class FileResult:
    """The outcome for one input file.

    Attributes:
        path: The file.
        name: Its name in the results.
        frames: Each frame that was searched.
        errors: One message for each cause of data not being searched.
        warnings: Other messages about the file.
    """

    path: Path
    name: str
    frames: list[FrameResult] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def add_error(self, error: Exception) -> None:
        """Record an exception as one line that names the file, unless it repeats an earlier one.

        Args:
            error: Of any type.
        """
        message = str(error)
        if not isinstance(error, InputError):
            message = f"{self.path}: cannot process it: {type(error).__name__}: {format_error(error)}"
        if message not in self.errors:
            self.errors.append(message)


@dataclass
class SurveyPredictor:
    """Predicts on files frame by frame, and accumulates the results.

    Attributes:
        detector: The detector.
        reader: Opens each file as frames.
        min_score: The lowest score kept.
        waterfall: Whether plain images are waterfalls. None detects it for each image.
        with_masks: Whether to compute masks.
        contacts: The contacts so far, merged within each file.
        files: The result of each file.
        areas_m2: The area of each frame, where it is known.
        estimated_area_m2: Their total, with an assumed scale where it is not known.
        has_navigation: Whether any file gave positions.
    """

    detector: Predictor
    reader: SurveyReader
    min_score: float
    waterfall: bool | None
    with_masks: bool
    contacts: list[Contact] = field(default_factory=list)
    files: list[FileResult] = field(default_factory=list)
    areas_m2: list[float | None] = field(default_factory=list)
    estimated_area_m2: float = 0.0
    has_navigation: bool = False

    @property
    def failures(self) -> list[str]:
        """One line for each file that was not searched completely."""
        return [
            "; ".join([result.errors[0], *(error.removeprefix(f"{result.path}: ") for error in result.errors[1:])])
            for result in self.files
            if result.errors
        ]

    def predict_file(self, path: Path, name: str) -> None:
        """Add one file's result. An error is recorded in it, so that no file can cost the results of the others.

        Args:
            path: An image, recording or mosaic.
            name: Its name in the results.
        """
        self.files.append(result := FileResult(path, name))
        try:
            survey = self.reader(path)
        except Exception as error:
            result.add_error(error)
            return
        self.has_navigation |= survey.has_navigation
        result.warnings += survey.warnings
        error_count = 0
        for index, read_frame in enumerate(track_progress(survey.frames, name, unit=" frames", leave=False)):
            try:
                if error_count < MAX_FRAME_ERRORS and (frame := read_frame()):
                    result.frames.append(self._predict_frame(frame, index, result))
            except Exception as error:
                error_count += 1
                result.add_error(error)
        if error_count and result.frames:
            result.errors[1:] = [f"{path}: only {len(result.frames)} of its {len(survey.frames)} frames were searched"]
        result.errors += [survey.corruption_error] if survey.corruption_error else []
        if not (result.frames or result.errors):
            self._add_warning(result, "has no surveyed seabed: every pixel is missing or constant")
        self.contacts += _merge_across_seams(result.frames)

    def choose_threshold(self, contacts_per_km2: float | None = None) -> float:
        """Return the threshold for all the files so far.

        Args:
            contacts_per_km2: The budget, if not the default.
        """
        scores = (contact.instance.score for contact in self.contacts)
        return choose_threshold(scores, self.estimated_area_m2, contacts_per_km2 or DEFAULT_CONTACTS_PER_KM2)

    def _add_warning(self, result: FileResult, message: str) -> None:
        result.warnings.append(f"{result.path}: {message}")
        self.reader.warnings.append(result.warnings[-1])

    def _predict_frame(self, frame: Frame, index: int, result: FileResult) -> FrameResult:
        pixels, area_m2, scale = frame.pixels, frame.area_m2, frame.scale or self.reader.scale
        is_waterfall = self.waterfall if frame.is_waterfall is None else frame.is_waterfall
        is_waterfall = detect_waterfall(pixels) if is_waterfall is None else is_waterfall
        if frame.is_mosaic:
            detections = predict_mosaic(self.detector, pixels, self.min_score, self.with_masks)
        else:
            detections = self._predict_in_strips(pixels, is_waterfall, scale)
        detections = [detection for detection in detections if frame.is_in_core(detection.box)]
        name, size = result.name, get_image_size(pixels)
        if not frame.scale:  # a page of a plain image, which has its own pixel coordinates
            name = f"{name} {frame.name_suffix}" if frame.name_suffix else name
            area_m2 = self.detector.preprocessing.compute_area_m2(size, is_waterfall, self.reader.pixel_m, scale)
            if area_m2 and not is_waterfall:
                area_m2 *= _compute_surveyed_fraction(pixels)
            if pixels.min() == pixels.max():
                self._add_warning(result, f"{frame.name_suffix or 'the image'} is blank")
        contacts = [
            Contact(
                name,
                replace(detection, box=frame.to_file_box(detection.box), mask=None),
                frame.measure_contact(detection.box),
                len(self.areas_m2),
            )
            for detection in detections
        ]
        digest = hash_file(result.path) if self.with_masks and not frame.name_suffix else ""
        self.areas_m2.append(area_m2)
        if area_m2 is None:
            pixel_m = self.reader.pixel_m or ASSUMED_OBJECT_M / self.reader.object_px
            area_m2 = estimate_area_m2(self.detector.preprocessing, size, is_waterfall, scale, pixel_m)
        self.estimated_area_m2 += area_m2
        return FrameResult(index, frame.name_suffix, Scene(result.path, size, detections, digest), contacts)

    def _predict_in_strips(self, pixels: np.ndarray, is_waterfall: bool, scale: float | None) -> list[Instance]:
        """A long waterfall may be enlarged several times, so resizing it whole could exhaust the memory."""
        width, height = size = get_image_size(pixels)
        views = self.detector.preprocessing.get_inference_views(size, is_waterfall, scale)
        scales = [view.affine.scale_y for view in views]
        overlap = math.ceil(2 * self.detector.chip_px / min(scales))
        strip_height = max(4 * overlap, round(MAX_STRIP_PIXELS / (width * max(scales) ** 2)))
        detections = []
        for core_top in range(0, height, strip_height):
            top, core_bottom = max(0, core_top - overlap), core_top + strip_height
            strip = pixels[top : core_bottom + overlap]
            strip_detections = predict_image(self.detector, strip, is_waterfall, self.min_score, self.with_masks, scale)
            if height <= strip_height:
                return strip_detections
            detections += [
                detection.apply_affine(Affine(shift_y=top))
                for detection in strip_detections
                if core_top - overlap / 4 <= top + get_box_center(detection.box)[1] < core_bottom + overlap / 4
            ]
        return [best for best, *_ in group_overlapping_detections(detections)]


def _compute_surveyed_fraction(pixels: np.ndarray) -> float:
    # Decimation bounds the memory, and unlike averaging keeps the speckle that tells seabed from a margin.
    step = math.ceil(math.sqrt(pixels.size / MAX_STRIP_PIXELS))
    return float(find_surveyed_pixels(np.ascontiguousarray(pixels[::step, ::step])).mean())


def _merge_across_seams(frames: list[FrameResult]) -> list[Contact]:
    """Frames overlap, so an object on a seam is detected twice. Merging by position would miss files without one."""
    contacts = [contact for frame in frames for contact in frame.contacts]
    are_pages = len({contact.image for contact in contacts}) > 1
    if are_pages or len({contact.frame_index for contact in contacts}) <= 1:
        return contacts
    by_instance = {id(contact.instance): contact for contact in contacts}
    groups = group_overlapping_detections([contact.instance for contact in contacts])
    return [by_instance[id(best)] for best, *_ in groups]
