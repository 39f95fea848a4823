"""Image geometry: boxes, affine transforms between pixel grids, and the sonar range of each column.

Pixel corners have integer coordinates, so pixel (0, 0) is the box (0, 0, 1, 1).
Range is a fraction of the swath: 0 at the nadir and 1 at the far edge.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

Box = tuple[float, float, float, float]  # x_min, y_min, x_max, y_max
Size = tuple[int, int]  # width, height
Point = tuple[float, float]  # x, y
RangeSpan = tuple[float, float]  # the range at an image's left edge and at its right edge

# Pixel values of a range channel.
UNKNOWN_RANGE = 0  # equals the padding value
MIN_RANGE_VALUE, MAX_RANGE_VALUE = 1, 255


def get_box_size(box: Box) -> tuple[float, float]:
    """Return the width and height of a box.

    Args:
        box: In pixels. An inverted axis has length 0.
    """
    return max(box[2] - box[0], 0), max(box[3] - box[1], 0)


def get_box_area(box: Box) -> float:
    """Return the area of a box.

    Args:
        box: In pixels. An inverted box has area 0.
    """
    return math.prod(get_box_size(box))


def get_box_center(box: Box) -> Point:
    """Return the center of a box as (x, y).

    Args:
        box: In pixels.
    """
    return (box[0] + box[2]) / 2, (box[1] + box[3]) / 2


def intersect_boxes(first: Box, second: Box) -> Box:
    """Return the intersection of two boxes, which is inverted and has area 0 if they are disjoint.

    Args:
        first: In pixels.
        second: In the same coordinates as `first`.
    """
    return max(first[0], second[0]), max(first[1], second[1]), min(first[2], second[2]), min(first[3], second[3])


def compute_iou(first: Box, second: Box) -> float:
    """Return the intersection over union of two boxes, or 0 if either is empty.

    Args:
        first: In pixels.
        second: In the same coordinates as `first`.
    """
    intersection = get_box_area(intersect_boxes(first, second))
    return intersection / (get_box_area(first) + get_box_area(second) - intersection) if intersection else 0.0


def clip_box(box: Box, size: Size) -> Box:
    """Return the part of a box that is inside an image.

    Args:
        box: In image pixels.
        size: The image's width and height.
    """
    return intersect_boxes(box, (0, 0, *size))


def expand_box(box: Box, margin: float) -> Box:
    """Return a box with all four edges moved outward, without clipping.

    Args:
        box: In pixels.
        margin: Pixels to add on each side. A negative value shrinks the box.
    """
    return box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin


def contains_point(box: Box, point: Point) -> bool:
    """Return whether a point is inside a box.

    Args:
        box: Includes its minimum edges and excludes its maximum edges.
        point: (x, y) in the same coordinates.
    """
    return box[0] <= point[0] < box[2] and box[1] <= point[1] < box[3]


def to_pixel_window(box: Box, size: Size) -> tuple[int, int, int, int]:
    """Clip a box to an image and round it outward, giving bounds for `image[y0:y1, x0:x1]`.

    Args:
        box: In image pixels. The window is empty if it is outside the image.
        size: The image's width and height.
    """
    x0, y0, x1, y1 = clip_box(box, size)
    return math.floor(x0), math.floor(y0), max(math.ceil(x1), math.floor(x0)), max(math.ceil(y1), math.floor(y0))


def get_image_size(image: np.ndarray) -> Size:
    """Return the width and height of an image.

    Args:
        image: [H, W] or [H, W, C].
    """
    return image.shape[1], image.shape[0]


@dataclass(frozen=True)
class Affine:
    """An axis-aligned affine transform: x' = scale_x * x + shift_x, and likewise for y.

    Attributes:
        scale_x: Output pixels per input pixel. A negative value flips horizontally.
        scale_y: Output pixels per input pixel. A negative value flips vertically.
        shift_x: Horizontal translation, in output pixels.
        shift_y: Vertical translation, in output pixels.
    """

    scale_x: float = 1
    scale_y: float = 1
    shift_x: float = 0
    shift_y: float = 0

    @classmethod
    def from_center(cls, point: Point, size: Size, scale_x: float = 1, scale_y: float = 1) -> Affine:
        """Create a transform that centers a point. The shift is an integer, so a scale of 1 does not blur.

        Args:
            point: The input coordinates to map to the center of the output.
            size: The output's width and height.
            scale_x: Horizontal output pixels per input pixel.
            scale_y: Vertical output pixels per input pixel.
        """
        return cls(scale_x, scale_y, round(size[0] / 2 - scale_x * point[0]), round(size[1] / 2 - scale_y * point[1]))

    def invert(self) -> Affine:
        """Return the transform from output coordinates to input coordinates."""
        return Affine(1 / self.scale_x, 1 / self.scale_y, -self.shift_x / self.scale_x, -self.shift_y / self.scale_y)

    def transform_point(self, point: Point) -> Point:
        """Map a point to output coordinates.

        Args:
            point: (x, y) in input pixels.
        """
        return self.scale_x * point[0] + self.shift_x, self.scale_y * point[1] + self.shift_y

    def transform_box(self, box: Box) -> Box:
        """Map a box to output coordinates, reordering its corners after a flip.

        Args:
            box: In input pixels.
        """
        x0, x1 = sorted(self.scale_x * x + self.shift_x for x in (box[0], box[2]))
        y0, y1 = sorted(self.scale_y * y + self.shift_y for y in (box[1], box[3]))
        return x0, y0, x1, y1

    def warp_image(self, image: np.ndarray, size: Size, fill: float | None = None) -> np.ndarray:
        """Resample an image onto the output grid.

        Args:
            image: [H, W]. Interpolation is bicubic for uint8 and bilinear for other types.
            size: The output's width and height.
            fill: The value outside `image`. None uses the mean of the sampled region, since black resembles a
                shadow, or 0 if that region is empty.
        """
        # Cropping first makes the cost proportional to the output size, and OpenCV rejects sides over 32,767 px.
        source_box = expand_box(self.invert().transform_box((0, 0, *size)), 2)
        x0, y0, x1, y1 = to_pixel_window(source_box, get_image_size(image))
        crop = image[y0:y1, x0:x1]
        if not crop.size:
            return np.full(size[::-1], fill or 0, image.dtype)
        # In OpenCV, pixel centers have integer coordinates.
        matrix = np.array(
            [
                [self.scale_x, 0, self.scale_x * (x0 + 0.5) + self.shift_x - 0.5],
                [0, self.scale_y, self.scale_y * (y0 + 0.5) + self.shift_y - 0.5],
            ]
        )
        border_value = float(crop.mean()) if fill is None else fill
        # Bilinear interpolation suits masks, but would smooth an image's speckle.
        interpolation = cv2.INTER_CUBIC if image.dtype == np.uint8 else cv2.INTER_LINEAR
        return cv2.warpAffine(np.ascontiguousarray(crop), matrix, size, flags=interpolation, borderValue=[border_value])


def slice_range_span(span: RangeSpan | None, width: int, left: float, right: float) -> RangeSpan | None:
    """Return the range span of a horizontal slice of an image.

    Args:
        span: The span of the whole image. None, for unknown, is returned unchanged.
        width: The image's width in pixels.
        left: The x coordinate of the slice's left edge.
        right: The x coordinate of the slice's right edge.
    """
    if span is None:
        return None
    range_per_px = (span[1] - span[0]) / width
    return span[0] + left * range_per_px, span[0] + right * range_per_px


def create_range_channel(span: RangeSpan | None, shape: tuple[int, ...]) -> np.ndarray:
    """Encode each pixel's range as a uint8 array, which can be cropped and padded together with the image.

    Args:
        span: Ranges 0 to 1 map to `MIN_RANGE_VALUE` to `MAX_RANGE_VALUE`. None gives `UNKNOWN_RANGE` everywhere.
        shape: The image's shape, (H, W).
    """
    if span is None:
        return np.full(shape, UNKNOWN_RANGE, np.uint8)
    ranges = np.interp(np.arange(shape[1]) + 0.5, (0, shape[1]), span).clip(0, 1)
    return np.broadcast_to(
        np.rint(MIN_RANGE_VALUE + ranges * (MAX_RANGE_VALUE - MIN_RANGE_VALUE)).astype(np.uint8), shape
    )
