"""Drawing of scenes, contacts and samples as uint8 RGB arrays of shape (H, W, 3)."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from PIL import Image, ImageDraw

from syn2real.datasets.images import read_grayscale, read_rgb
from syn2real.structures.boxes import Affine, expand_box, get_box_center, get_box_size, get_image_size, to_pixel_window
from syn2real.structures.scenes import Instance, Scene
from syn2real.transforms.preprocessing import PreprocessingConfig

PREDICTION_COLOR, LABEL_COLOR = (255, 170, 0), (60, 220, 255)  # orange and blue, a colorblind-safe pair
GRID_GAP_PX = 4
CLOSE_UP_PX = 160
MIN_LONG_SIDE_PX, MAX_LONG_SIDE_PX, MIN_SHORT_SIDE_PX = 640, 4096, 1024  # of an overlay; the last takes precedence
MAX_PART_PX = 40_000  # browsers and viewers do not show much longer images


def enhance_for_display(image: np.ndarray, white_level: float | None = None) -> np.ndarray:
    """Convert to RGB with a gamma that brightens the midtones, because sonar images are mostly dark.

    Args:
        image: Grayscale image, of shape (H, W).
        white_level: Pixel value that maps to white. Defaults to the 99.8th percentile.
    """
    white_level = white_level or max(1.0, float(np.percentile(image, 99.8)))
    # A lookup table avoids float64 copies of a long waterfall.
    values = np.arange(256) if image.dtype == np.uint8 else image
    levels = (255 * (values / white_level).clip(0, 1) ** 0.7).astype(np.uint8)
    return cv2.cvtColor(levels if values is image else cv2.LUT(image, levels), cv2.COLOR_GRAY2RGB)


def draw_overlay(
    image: np.ndarray, predictions: Sequence[Instance] = (), targets: Sequence[Instance] = (), longest_px: int = 1024
) -> np.ndarray:
    """Draw predictions and ground truth on a resized image.

    Args:
        image: Grayscale image, of shape (H, W).
        predictions: Drawn in orange, with mask outline (or box), class and score.
        targets: Drawn as blue boxes.
        longest_px: Length of the output's longer side.
    """
    scale = longest_px / max(image.shape)
    width, height = (max(1, round(side * scale)) for side in get_image_size(image))
    rgb = enhance_for_display(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA))
    affine = Affine(width / image.shape[1], height / image.shape[0])
    predictions = [instance.apply_affine(affine) for instance in predictions]
    targets = [instance.apply_affine(affine) for instance in targets]
    for instance in predictions:
        _draw_mask_outline(rgb, instance, PREDICTION_COLOR)
    pil_image = Image.fromarray(rgb)
    draw = ImageDraw.Draw(pil_image)
    for instance in targets:
        draw.rectangle(instance.box, outline=LABEL_COLOR)
    for instance in predictions:
        if not instance.mask:
            draw.rectangle(instance.box, outline=PREDICTION_COLOR)
        text = f"{instance.label} {instance.score:.2f}"
        position = max(0, min(instance.box[0], width - draw.textlength(text))), max(0, instance.box[1] - 14)
        draw.text(position, text, PREDICTION_COLOR, stroke_width=1, stroke_fill="black")
    return np.asarray(pil_image)


def draw_overlay_parts(image: np.ndarray, predictions: Sequence[Instance]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a name suffix and an overlay at a legible size. A very long image gives one for each part with a contact.

    Args:
        image: Grayscale image, of shape (H, W).
        predictions: In the pixel coordinates of `image`.
    """
    short_side, long_side = sorted(image.shape)
    scale = max(
        np.clip(long_side, MIN_LONG_SIDE_PX, MAX_LONG_SIDE_PX) / long_side, min(1, MIN_SHORT_SIDE_PX / short_side)
    )
    part_length, axis = round(MAX_PART_PX / scale), "xy"[image.shape[0] == long_side]
    if long_side <= part_length:
        yield "", draw_overlay(image, predictions, longest_px=round(long_side * scale))
        return
    by_part = defaultdict[int, list[Instance]](list)
    for instance in predictions:
        by_part[int(np.clip(get_box_center(instance.box)[axis == "y"], 0, long_side - 1) // part_length)].append(
            instance
        )
    for index, instances in sorted(by_part.items()):
        start, end = max(0, index * part_length - CLOSE_UP_PX), (index + 1) * part_length + CLOSE_UP_PX
        part, shift = (
            (image[start:end], Affine(shift_y=-start)) if axis == "y" else (image[:, start:end], Affine(shift_x=-start))
        )
        shifted = [instance.apply_affine(shift) for instance in instances]
        yield f"{axis} {start:07}", draw_overlay(part, shifted, longest_px=round(max(part.shape) * scale))


def draw_close_up(image: np.ndarray, instance: Instance, color: tuple[int, int, int] = PREDICTION_COLOR) -> np.ndarray:
    """Draw an instance's box on a `CLOSE_UP_PX` square crop that includes the surrounding seabed.

    Args:
        image: Grayscale image, of shape (H, W).
        instance: Object to center, in the pixel coordinates of `image`.
        color: RGB color of the box. With `LABEL_COLOR`, the mask is outlined too.
    """
    zoom = CLOSE_UP_PX / max(2.5 * max(get_box_size(instance.box)), 32)
    affine = Affine.from_center(get_box_center(instance.box), (CLOSE_UP_PX, CLOSE_UP_PX), zoom, zoom)
    rgb = enhance_for_display(affine.warp_image(image, (CLOSE_UP_PX, CLOSE_UP_PX)))
    transformed = instance.apply_affine(affine)
    if color == LABEL_COLOR:
        _draw_mask_outline(rgb, transformed, PREDICTION_COLOR)
    x0, y0, x1, y1 = map(round, expand_box(transformed.box, 2))
    return cv2.rectangle(rgb, (x0, y0), (x1, y1), color)


def draw_chip_grid(chips: np.ndarray, column_count: int) -> np.ndarray:
    """Arrange chips at twice their size, with a common white level so that their brightness is comparable.

    Args:
        chips: uint8 array of shape (N, H, W) or (N, H, W, 3).
        column_count: Maximum number of chips per row.
    """
    enlarged = [cv2.resize(chip, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST) for chip in chips]
    return arrange_grid([chip if chip.ndim == 3 else enhance_for_display(chip, 255) for chip in enlarged], column_count)


def draw_dataset_preview(scenes: Sequence[Scene]) -> np.ndarray:
    """Draw the first images of a synthetic dataset.

    Args:
        scenes: If any has instances, each image is drawn twice: without and with its masks.
    """
    if not any(scene.instances for scene in scenes):
        return draw_chip_grid(np.array([read_rgb(scene.path) for scene in scenes[:32]]), 8)
    examples = [(read_grayscale(scene.path), scene.instances) for scene in scenes[:8]]
    cells = [draw_masks(image, drawn, zoom=2) for image, instances in examples for drawn in ([], instances)]
    return arrange_grid(cells, 4)


def draw_erased_candidates(
    candidate_scenes: list[Scene], backgrounds: list[Scene], preprocessing: PreprocessingConfig
) -> np.ndarray:
    """Draw each view of the scene with the most candidate detections, before and after they are erased.

    Args:
        candidate_scenes: Target-domain scenes whose instances are the candidate detections.
        backgrounds: The erased views, each with its source scene's digest as `background`.
        preprocessing: The configuration that produced those views.
    """
    scene = max(candidate_scenes, key=lambda scene: len(scene.instances))
    image, cells = read_grayscale(scene.path), []
    views = preprocessing.get_training_views(scene.size, scene.is_waterfall, scene.scale)
    erased_views = (background for background in backgrounds if background.background == scene.digest)
    for view, erased_view in zip(views, erased_views, strict=True):
        transformed = [instance.apply_affine(view.affine) for instance in scene.instances]
        visible = [instance for instance in transformed if view.contains_box(instance.box)]
        cells += [
            draw_overlay(view.apply(image), visible, longest_px=640),
            draw_overlay(read_grayscale(erased_view.path), longest_px=640),
        ]
    return arrange_grid(cells, 4)


def draw_masks(image: np.ndarray, instances: Sequence[Instance], zoom: int) -> np.ndarray:
    """Draw mask outlines on an enlarged image.

    Args:
        image: Grayscale image, of shape (H, W).
        instances: Synthetic instances are drawn in orange, and real ones in blue.
        zoom: Nearest-neighbor magnification factor.
    """
    rgb = enhance_for_display(cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST))
    for instance in instances:
        color = PREDICTION_COLOR if instance.is_synthetic else LABEL_COLOR
        _draw_mask_outline(rgb, instance.apply_affine(Affine(zoom, zoom)), color)
    return rgb


def arrange_grid(images: Sequence[np.ndarray], column_count: int) -> np.ndarray:
    """Tile images in row-major order on a white background.

    Args:
        images: At least one RGB image. Each cell has the maximum height and width.
        column_count: Maximum number of images per row.
    """
    cell_height, cell_width = (max(image.shape[axis] for image in images) + GRID_GAP_PX for axis in (0, 1))
    column_count = min(column_count, len(images))
    row_count = -(-len(images) // column_count)
    grid = np.full((row_count * cell_height - GRID_GAP_PX, column_count * cell_width - GRID_GAP_PX, 3), 255, np.uint8)
    for index, image in enumerate(images):
        top, left = index // column_count * cell_height, index % column_count * cell_width
        grid[top : top + image.shape[0], left : left + image.shape[1]] = image
    return grid


def add_caption(image: np.ndarray, text: str) -> np.ndarray:
    """Return an image under a white band of wrapped text.

    Args:
        image: RGB.
        text: ASCII text.
    """
    width = image.shape[1]
    scale = max(0.4, width / 1100)  # legible when the image is shown as a thumbnail
    lines, line_height = textwrap.wrap(text, max(8, int(width / scale / 18))), round(36 * scale)
    band = np.full((line_height * len(lines) + line_height // 3, width, 3), 255, np.uint8)
    for index, line in enumerate(lines, 1):
        cv2.putText(
            band, line, (2, index * line_height - 2), cv2.FONT_HERSHEY_SIMPLEX, scale, (0, 0, 0), 1, cv2.LINE_AA
        )
    return np.vstack([band, image])


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode an image as JPEG at quality 85.

    Args:
        image: uint8 RGB image, of shape (H, W, 3).
    """
    return cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()


def _draw_mask_outline(image: np.ndarray, instance: Instance, color: tuple[int, int, int]) -> None:
    if instance.mask:
        window = to_pixel_window(instance.mask.extent, get_image_size(image))
        if (pixels := instance.mask.to_array(window)).any():
            contours, _ = cv2.findContours(pixels.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
            cv2.drawContours(image, contours, -1, color, offset=window[:2])
