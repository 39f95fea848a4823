"""Frames: the regions of a survey file that are read and passed to the detector one at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from syn2real.datasets.images import list_pages, read_grayscale
from syn2real.structures.boxes import Box
from syn2real.structures.scenes import ContactMeasurement

FRAME_PX = 1200
OVERLAP_PX = 96  # on each side, so that an object on a boundary is complete in one frame

FrameSpan = tuple[int, int, int, int]  # start and end with the overlap, then without it (the core)


@dataclass(frozen=True)
class Frame:
    """One region of a survey file. Its callbacks take a box in pixels of the frame.

    Attributes:
        pixels: uint8 array of shape (height, width).
        name_suffix: Name that is unique among the file's frames. Empty for an image's first page.
        scale: 1 if the frame was resampled to the detector's scale, and None for a page of a plain image.
        is_waterfall: None if it must be inferred from the pixels.
        is_mosaic: If true, shadows may fall in any direction.
        area_m2: Seabed area excluding the overlap, if known.
        is_in_core: Whether this frame, rather than an overlapping one, reports the box.
        to_file_box: Converts the box to the file's coordinates.
        measure_contact: Measures the position and size of the object in the box.
    """

    pixels: np.ndarray
    name_suffix: str = ""
    scale: float | None = None
    is_waterfall: bool | None = None
    is_mosaic: bool = False
    area_m2: float | None = None
    is_in_core: Callable[[Box], bool] = lambda box: True
    to_file_box: Callable[[Box], Box] = lambda box: box
    measure_contact: Callable[[Box], ContactMeasurement] = lambda box: ContactMeasurement()


@dataclass(frozen=True)
class Survey:
    """One input file, as lazily read frames.

    Attributes:
        frames: A loader for each frame, which returns None if the frame holds no data.
        warnings: Messages about the file for the user.
        corruption_error: Error message if part of the file is unreadable.
        has_navigation: Whether contacts can be given a latitude and longitude.
    """

    frames: Sequence[Callable[[], Frame | None]]
    warnings: list[str] = field(default_factory=list)
    corruption_error: str | None = None
    has_navigation: bool = False

    @classmethod
    def from_image(cls, path: Path, warnings: Sequence[str] = ()) -> Survey:
        """Create a survey with a frame for each page of an image.

        Args:
            path: Image file, whose pixels are read when a frame is loaded.
            warnings: Messages about the file for the user.
        """
        return cls([partial(_read_page, path, page_index) for page_index in list_pages(path)], list(warnings))


def compute_frame_spans(length: int) -> list[FrameSpan]:
    """Divide an axis into overlapping frames whose cores are about equal and at most `FRAME_PX` long.

    Args:
        length: Size of the axis in pixels.
    """
    frame_count = math.ceil(length / FRAME_PX)
    boundaries = [round(length * index / frame_count) for index in range(frame_count + 1)]
    return [
        (max(0, start - OVERLAP_PX), min(length, end + OVERLAP_PX), start, end) for start, end in pairwise(boundaries)
    ]


def _read_page(path: Path, page_index: int) -> Frame:
    return Frame(read_grayscale(path, page_index), f"page {page_index + 1}" if page_index else "")
