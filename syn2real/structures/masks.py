"""Instance masks, and their conversion to and from COCO's polygons and run-length encoding (RLE)."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from syn2real.structures.boxes import Affine, Box, Size, get_box_size, to_pixel_window


@dataclass(frozen=True, eq=False)
class Mask:
    """A mask cropped to its object, so that its memory use is independent of the image size.

    The `from_*` constructors return None if no pixel is set.

    Attributes:
        extent: The box, in image pixels, onto which `values` is resampled.
        values: Booleans or probabilities [rows, columns], at any resolution.
    """

    extent: Box
    values: np.ndarray

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, x: float = 0, y: float = 0) -> Mask | None:
        """Create a mask from an array, cropped to its nonzero pixels.

        Args:
            pixels: [H, W], covering all or part of the image.
            x: The image coordinate of the array's left edge.
            y: The image coordinate of the array's top edge.
        """
        rows, columns = np.flatnonzero(pixels.any(axis=1)), np.flatnonzero(pixels.any(axis=0))
        if not rows.size:
            return None
        x0, y0, x1, y1 = int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
        return cls((x + x0, y + y0, x + x1, y + y1), pixels[y0:y1, x0:x1].astype(bool))

    @classmethod
    def from_polygons(cls, polygons: list[list[float]], size: Size) -> Mask | None:
        """Rasterize the union of polygons with pycocotools, as COCO evaluation does.

        Pillow's rasterizer would make small objects a third larger.

        Args:
            polygons: Each a flat list [x0, y0, x1, y1, ...] of three or more vertices, in image pixels.
            size: The image's width and height.
        """
        if any(len(polygon) < 6 or len(polygon) % 2 for polygon in polygons):
            raise ValueError("a polygon needs three points or more, as x y pairs")
        vertex_arrays = [np.array(polygon, float).reshape(-1, 2) for polygon in polygons]
        points = np.concatenate(vertex_arrays)
        if not (np.abs(points) < 3 * max(size)).all():
            raise ValueError(f"a polygon vertex is far outside the {size[0]} x {size[1]} image")
        (left, top), (right, bottom) = points.min(axis=0), points.max(axis=0)
        x0, y0, x1, y1 = to_pixel_window((left, top, right, bottom), size)
        if x0 == x1 or y0 == y1:
            return None
        window_polygons = [(vertices - (x0, y0)).ravel().tolist() for vertices in vertex_arrays]
        rles = coco_mask.frPyObjects(window_polygons, y1 - y0, x1 - x0)
        return cls.from_pixels(coco_mask.decode(coco_mask.merge(rles)), x0, y0)

    @classmethod
    def from_rle(cls, rle: dict[str, Any], size: Size) -> Mask | None:
        """Validate and decode a COCO RLE.

        Args:
            rle: `size` as [height, width], and column-major `counts` as a list or a compressed string.
            size: The image's width and height, which the RLE must match.
        """
        width, height = size
        if list(rle["size"]) != [height, width]:
            raise ValueError(
                f"the mask is {rle['size'][1]} x {rle['size'][0]}, not the image's size ({width} x {height})"
            )
        counts = rle["counts"] if isinstance(rle["counts"], list) else _decompress_rle_counts(rle["counts"])
        if sum(counts) != width * height or min(counts) < 0:
            raise ValueError(f"the mask's run lengths do not add up to the image's {width * height} pixels")
        # Only the columns that contain the object are decoded.
        leading_columns = counts[0] // height
        trailing_columns = counts[-1] // height * (len(counts) % 2) * (len(counts) > 1)
        run_lengths = np.array(counts)
        run_lengths[0] -= leading_columns * height
        run_lengths[-1] -= trailing_columns * height
        pixels = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(-1, height).T
        return cls.from_pixels(pixels, leading_columns)

    def apply_affine(self, affine: Affine) -> Mask:
        """Return a transformed mask. `values` is flipped as needed, but not resampled.

        Args:
            affine: From the current image coordinates to the new ones.
        """
        values = self.values[:: 1 if affine.scale_y > 0 else -1, :: 1 if affine.scale_x > 0 else -1]
        return Mask(affine.transform_box(self.extent), values)

    def to_array(self, window: tuple[int, int, int, int]) -> np.ndarray:
        """Rasterize the mask to a bool array [y1 - y0, x1 - x0], thresholding at 0.5.

        Args:
            window: (x0, y0, x1, y1) in image pixels.
        """
        x0, y0, x1, y1 = window
        width, height = get_box_size(self.extent)
        if x0 == x1 or y0 == y1 or not width * height:
            return np.zeros((y1 - y0, x1 - x0), bool)
        row_count, column_count = self.values.shape
        to_window = Affine(width / column_count, height / row_count, self.extent[0] - x0, self.extent[1] - y0)
        return to_window.warp_image(self.values.astype(np.float32), (x1 - x0, y1 - y0), fill=0) >= 0.5

    def to_polygon(self, size: Size) -> list[float]:
        """Return one flat polygon along pixel edges that rasterizes to exactly this mask; [] if it is empty.

        Zero-width edges connect the contours of separate components and of holes.

        Args:
            size: The image's width and height, to which the mask is clipped.
        """
        window = to_pixel_window(self.extent, size)
        # OpenCV traces pixel centers. After 2x upsampling, those round to the original pixels' edges.
        upsampled = self.to_array(window).repeat(2, 0).repeat(2, 1)
        if not upsampled.any():
            return []
        contours, _ = cv2.findContours(upsampled.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        rings = [(np.r_[contour, contour[:1]][:, 0] + 1) // 2 + window[:2] for contour in contours]
        points = np.concatenate([*rings, *(ring[:1] for ring in rings[-2::-1])])
        return points[(points != np.roll(points, -1, 0)).any(1)].ravel().tolist()

    def to_rle(self, size: Size) -> dict[str, Any]:
        """Encode the mask as a compressed COCO RLE, without allocating an image-sized array.

        Args:
            size: The image's width and height, to which the mask is clipped.
        """
        width, height = size
        window = to_pixel_window(self.extent, size)
        columns, rows = np.nonzero(self.to_array(window).T)
        offsets = (columns + window[0]) * height + rows + window[1]
        run_boundaries = np.setxor1d(offsets, offsets + 1, assume_unique=True)
        counts = np.diff([0, *run_boundaries[run_boundaries < width * height], width * height]).tolist()
        compressed = coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
        return {"size": [height, width], "counts": compressed["counts"].decode()}


def _decompress_rle_counts(text: str) -> list[int]:
    """Decode a compressed `counts` string. pycocotools would pad a truncated one with uninitialized memory."""
    counts: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:  # no continuation bit, so this character's top data bit is the sign
            value -= (code & 16) << shift - 4
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
        elif shift > 64:
            raise ValueError("the mask's run lengths are corrupt: a count exceeds 64 bits")
    return counts
