"""Windowed reading of a georeferenced mosaic as frames with square pixels."""

import math
from functools import partial
from itertools import product

import numpy as np

from syn2real.errors import InputError
from syn2real.sonar.intensity import find_surveyed_pixels
from syn2real.sonar.measurement import measure_on_mosaic
from syn2real.structures.boxes import (
    Affine,
    Box,
    contains_point,
    expand_box,
    get_box_center,
    get_image_size,
    to_pixel_window,
)
from syn2real.structures.scenes import ContactMeasurement
from syn2real.survey.frames import OVERLAP_PX, Frame, FrameSpan, Survey, compute_frame_spans
from syn2real.survey.raster import Raster

MAX_PIXELS = 20_000_000_000  # in the file, or at the detector's scale
MAX_UPSAMPLING = 10
MIN_SURVEYED_FRACTION = 0.25  # of a contact's box; the shadow of an object at the swath's edge may lie outside it


def open_mosaic(raster: Raster, pixel_m: float, scale: float | None) -> Survey:
    """Divide a mosaic into lazily read frames. Raises `InputError` if it is too coarse or too large.

    Args:
        raster: A georeferenced file.
        pixel_m: Ground size of a frame's pixel.
        scale: If set, overrides `pixel_m`: frame pixels per file pixel, along the file's finer axis.
    """
    path, pixel_m = raster.path, min(raster.pixel_m) / scale if scale else pixel_m
    if (coarsest_m := max(raster.pixel_m)) > MAX_UPSAMPLING * pixel_m:
        raise InputError(f"{path}: its {coarsest_m:.2f} m pixels are too coarse for the detector's {pixel_m:.2f} m")
    width, height = (
        max(1, round(side * file_pixel_m / pixel_m))
        for side, file_pixel_m in zip(raster.size, raster.pixel_m, strict=True)
    )
    if max(width * height, math.prod(raster.size)) > MAX_PIXELS:
        raise InputError(f"{path}: is over the limit of {MAX_PIXELS:,} pixels; split it into tiles")
    to_file = Affine(raster.size[0] / width, raster.size[1] / height)
    frames = [
        partial(_read_frame, raster, to_file, pixel_m, *spans)
        for spans in product(compute_frame_spans(height), compute_frame_spans(width))
    ]
    return Survey(frames, corruption_error=raster.describe_unread_data(), has_navigation=True)


def _read_frame(
    raster: Raster, scaling: Affine, pixel_m: float, row_span: FrameSpan, column_span: FrameSpan
) -> Frame | None:
    x0, y0, x1, y1 = to_pixel_window(
        scaling.transform_box((column_span[0], row_span[0], column_span[1], row_span[1])), raster.size
    )
    size = max(1, round((x1 - x0) / scaling.scale_x)), max(1, round((y1 - y0) / scaling.scale_y))
    pixels, has_data = raster.read_window((x0, y0, x1, y1), size)
    if not (has_data.any() and (has_data := find_surveyed_pixels(pixels, has_data)).any()):
        return None
    # Fill with the median, since black would be detected as shadow.
    pixels = np.where(has_data, pixels, np.uint8(np.median(pixels[has_data])))
    to_file = Affine((x1 - x0) / size[0], (y1 - y0) / size[1], x0, y0)
    core_box = to_file.invert().transform_box(
        scaling.transform_box((column_span[2], row_span[2], column_span[3], row_span[3]))
    )
    left, top, right, bottom = (max(0, round(edge)) for edge in core_box)

    def is_in_core(box: Box) -> bool:
        x_min, y_min, x_max, y_max = to_pixel_window(box, size)
        is_surveyed = has_data[y_min:y_max, x_min:x_max]
        is_on_seabed = is_surveyed.sum() >= MIN_SURVEYED_FRACTION * is_surveyed.size
        return bool(is_on_seabed) and contains_point(expand_box(core_box, OVERLAP_PX / 4), get_box_center(box))

    def measure_contact(box: Box) -> ContactMeasurement:
        measurement = measure_on_mosaic(pixels, to_pixel_window(box, get_image_size(pixels)), pixel_m)
        longitude, latitude = raster.to_wgs84(
            *to_file.transform_point((measurement.across_m / pixel_m, measurement.row))
        )
        return ContactMeasurement(latitude, longitude, measurement.length_m, measurement.width_m)

    area_m2 = float(has_data[top:bottom, left:right].sum()) * pixel_m**2
    return Frame(
        pixels, f"x {x0:06} y {y0:06}", 1, False, True, area_m2, is_in_core, to_file.transform_box, measure_contact
    )
