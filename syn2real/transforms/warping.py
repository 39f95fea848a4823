"""Affine warps with shear, which `Affine` lacks. A matrix is 2 x 3, and its coordinates are pixels' corners."""

import cv2
import numpy as np

from syn2real.structures.boxes import Box, get_box_center, get_box_size, to_pixel_window


def warp_to_chip(
    image: np.ndarray, matrix: np.ndarray, size: int, border: int = cv2.BORDER_CONSTANT, fill: float = 0
) -> np.ndarray:
    """Return a square chip of a warped image. Cropping first keeps within OpenCV's size limit.

    Args:
        image: (H, W) or (H, W, C).
        matrix: From the image to the chip.
        size: The chip's side.
        border: An OpenCV border mode.
        fill: The value of a constant border.
    """
    corners = cv2.transform(
        np.array([[[0, 0], [size, 0], [0, size], [size, size]]], float), cv2.invertAffineTransform(matrix)
    )[0]
    x0, y0, x1, y1 = to_pixel_window((*corners.min(0) - 2, *corners.max(0) + 2), image.shape[1::-1])
    matrix = shift_origin(matrix, (x0 + 0.5, y0 + 0.5)) - [[0, 0, 0.5]] * 2
    if x0 == x1 or y0 == y1:
        return np.full((size, size, *image.shape[2:]), fill, image.dtype)
    return cv2.warpAffine(
        image[y0:y1, x0:x1], matrix, (size, size), flags=cv2.INTER_LINEAR, borderMode=border, borderValue=[fill] * 3
    )


def shift_origin(matrix: np.ndarray, origin: tuple[float, ...]) -> np.ndarray:
    """Return the same map for an image whose corner is at `origin`.

    Args:
        matrix: The map.
        origin: x and y, in its source coordinates.
    """
    return np.column_stack([matrix[:, :2], matrix @ (*origin, 1)])


def warp_box(box: Box, matrix: np.ndarray) -> Box:
    """Return an object's warped box. Objects do not fill the corners, so only a fifth of the shear widens it.

    Args:
        box: In the matrix's source coordinates.
        matrix: The map.
    """
    x, y = matrix @ (*get_box_center(box), 1)
    half_width, half_height = np.abs(matrix[:, :2] * [[1, 0.2], [1, 1]]) @ get_box_size(box) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height
