"""The images that `predict` writes once it has found the contacts: overlays, frames and chips."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from syn2real.commands.survey_prediction import FileResult, FrameResult
from syn2real.datasets.images import get_png_name, write_png
from syn2real.errors import InputError
from syn2real.files import mark_output_directory
from syn2real.structures.boxes import Box
from syn2real.structures.scenes import Contact, Scene
from syn2real.survey.frames import Frame
from syn2real.survey.reader import SurveyReader
from syn2real.visualization.images import draw_close_up, draw_overlay_parts, encode_jpeg

OVERLAYS_DIRECTORY, FRAMES_DIRECTORY = "pictures", "frames"


@dataclass
class ImageWriter:
    """Reads each frame that has a contact again, and draws it.

    Attributes:
        reader: The reader that the detections were made with.
        directory: Receives the overlays and frames.
        min_score: Detections below it are omitted.
        review_contacts: The contacts that need a chip.
        scenes: Each plain image, and each other frame that has a contact, by name.
    """

    reader: SurveyReader
    directory: Path
    min_score: float
    review_contacts: list[Contact]
    scenes: dict[str, Scene] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._chips = dict.fromkeys(map(_get_key, self.review_contacts), b"")

    def write_file(self, result: FileResult) -> None:
        """Write one file's images.

        Args:
            result: Receives an error if the file is no longer readable.
        """
        survey = None
        try:
            for frame_result in result.frames:
                detections = [instance for instance in frame_result.scene.instances if instance.score >= self.min_score]
                scene = replace(frame_result.scene, instances=detections)
                if not frame_result.name_suffix:
                    self.scenes[result.name] = scene
                if detections:
                    survey = survey or self.reader.open_file(result.path)
                    frame = survey.frames[frame_result.index]() if frame_result.index < len(survey.frames) else None
                    if frame is None or frame.pixels.shape[::-1] != scene.size:
                        raise InputError(f"{result.path}: changed while it was being searched")
                    self._write_frame(frame, frame_result, scene, result.name)
        except InputError as error:
            result.add_error(error)

    def attach_chips(self) -> list[Contact]:
        """Return `review_contacts` with their chips, once every file has been written."""
        return [replace(contact, chip=self._chips[_get_key(contact)]) for contact in self.review_contacts]

    def _write_frame(self, frame: Frame, frame_result: FrameResult, scene: Scene, name: str) -> None:
        overlay_directory = mark_output_directory(self.directory / OVERLAYS_DIRECTORY)
        for part_suffix, overlay in draw_overlay_parts(frame.pixels, scene.instances):
            write_png(overlay_directory / get_png_name(name, frame.name_suffix, part_suffix), overlay)
        if frame.name_suffix:
            frame_name = get_png_name(name, frame.name_suffix)
            write_png(path := mark_output_directory(self.directory / FRAMES_DIRECTORY) / frame_name, frame.pixels)
            self.scenes[f"{FRAMES_DIRECTORY}/{frame_name}"] = replace(scene, path=path)
        for detection, contact in zip(frame_result.scene.instances, frame_result.contacts, strict=True):
            if _get_key(contact) in self._chips:
                self._chips[_get_key(contact)] = encode_jpeg(draw_close_up(frame.pixels, detection))


def _get_key(contact: Contact) -> tuple[int, Box]:
    return contact.frame_index, contact.instance.box
