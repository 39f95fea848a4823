"""Finds and reads semantic mask images, in which each value or color is a class and each connected region an object."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from syn2real.datasets.formats.pairing import ImageIndex
from syn2real.datasets.formats.parsing import parse_class_name, wrap_parse_errors
from syn2real.datasets.images import read_raw_image
from syn2real.errors import InputError
from syn2real.files import read_text
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance, Scene

Color = tuple[int, ...]  # red, green, blue; a gray value is repeated three times

MASK_DIRECTORY_PATTERN = re.compile(
    r"(.*[ _-])?(masks?|labels?|annotations?|gt|ground.?truths?|segmentations?)([ _-].*)?", re.I
)
MASK_STEM_SUFFIX_PATTERN = re.compile(r"[ _.-](mask|label|gt|seg)$", re.I)
VOC_MASK_DIRECTORIES = ("segmentationclass", "segmentationclasspng")
LABELMAP_FILE = "labelmap.txt"
LABELMAP_LINE_PATTERN = re.compile(r"(.*?):\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*(?::|$)")

BACKGROUND_NAMES = ("background", "bg", "unlabeled", "unlabelled")
CLASS_INDEX_LIMIT = 64  # gray values below this are class indices
MAX_LOSSLESS_COLORS = 24  # a mask with more colors has been blurred or lossily compressed
LOSSLESS_TOLERANCE, LOSSY_TOLERANCE = 12, 60  # the maximum per-channel difference between colors of one class
MIN_REGION_AREA_PX = 4  # smaller regions of a mask with inexact colors are noise
VOID_INDEX_COLOR, VOC_VOID_COLOR = (255, 255, 255), (224, 224, 192)  # VOC's border around each object


def find_masks(
    source: Path, images: list[Path], has_label_file: Callable[[Path], bool]
) -> tuple[list[tuple[Path, Path]], set[Path]]:
    """Identify mask files by their directory names and stem suffixes, and pair them with images.

    Args:
        source: The source directory. Only directory names below it are considered.
        images: The image files under `source`.
        has_label_file: Returns True for an image that has labels in another format, and so is not a mask.

    Returns:
        (image, mask) pairs, and all the files that are masks, including unpaired ones.
    """
    candidates = dict.fromkeys(  # an ordered set
        path
        for path in images
        if MASK_STEM_SUFFIX_PATTERN.search(path.stem)
        or any(map(_is_mask_directory, path.relative_to(source).parts[:-1]))
        if not has_label_file(path)
    )
    image_index = ImageIndex(path for path in images if path not in candidates)
    pairs = image_index.pair_label_files(candidates, lambda path: MASK_STEM_SUFFIX_PATTERN.sub("", path.stem))
    mask_directories = {mask_path.parent for _, mask_path in pairs}
    # A name such as "annotation batch 2" may also denote a directory of sonar images.
    return pairs, {path for path in candidates if path.parent in mask_directories or looks_like_mask(path, True)}


def looks_like_mask(path: Path, has_mask_name: bool) -> bool:
    """Return whether an image consists of uniform regions, which speckle never does.

    Args:
        path: An image.
        has_mask_name: Its path suggests a mask, so it may also be blank or lossily compressed.
    """
    if not has_mask_name and path.suffix.lower() in (".jpg", ".jpeg"):
        return False
    values = read_raw_image(path)
    channel = values if values.ndim == 2 else values.sum(axis=2, dtype=np.float32)
    uniform_fraction = np.mean(channel[:, 1:] == channel[:, :-1]) if channel.shape[1] > 1 else 0
    if uniform_fraction < (0.6 if has_mask_name else 0.9):
        return False
    return has_mask_name or 1 < len(np.unique(channel)) <= MAX_LOSSLESS_COLORS


class MaskPalette:
    """The mapping from mask colors to classes. It is inferred from all masks, since a single mask is ambiguous.

    Args:
        mask_paths: One or more masks.
        files: Every file of the source, which is searched for CVAT's labelmap.txt.
        class_names: Class index -> name, from `find_class_names`. May be empty.
        warnings: Receives a message if the inferred background is not black.

    Attributes:
        is_indexed: The pixel values are class indices, not display colors.
        class_colors: One color per class, including the background.
        background_color: The color that is not an object.
        class_name_by_color: The class name of each object color.
    """

    def __init__(
        self, mask_paths: list[Path], files: list[Path], class_names: dict[int, str], warnings: list[str]
    ) -> None:
        pixel_counts, flat_pixel_counts, tolerance = Counter[Color](), Counter[Color](), LOSSLESS_TOLERANCE
        for path in mask_paths:
            colors, color_indices = _find_unique_colors(values := read_raw_image(path))
            pixel_counts.update(dict(zip(colors, np.bincount(color_indices.ravel()).tolist(), strict=True)))
            flat_counts = np.bincount(color_indices[_find_flat_pixels(values, len(colors))]).tolist()
            flat_pixel_counts.update({color: count for color, count in zip(colors, flat_counts, strict=False) if count})
            tolerance = LOSSY_TOLERANCE if len(colors) > MAX_LOSSLESS_COLORS else tolerance
        self.is_indexed = max(map(max, pixel_counts)) > 255 or all(
            len(set(color)) == 1 and (color[0] < CLASS_INDEX_LIMIT or color == VOID_INDEX_COLOR)
            for color in pixel_counts
        )
        labelmap = next((_read_labelmap(path) for path in files if path.name.lower() == LABELMAP_FILE), {})
        if self.is_indexed:
            self.class_colors = [color for color, _ in pixel_counts.most_common()]
            self.background_color = max(self.class_colors, key=lambda color: flat_pixel_counts[color])
        else:
            self.class_colors = _merge_similar_colors(flat_pixel_counts, labelmap, tolerance)
            nearest_classes = _find_nearest_colors(list(pixel_counts), self.class_colors)
            class_areas = np.bincount(nearest_classes, list(pixel_counts.values()))
            self.background_color = self.class_colors[int(class_areas.argmax())]
        if max(self.background_color) > (0 if self.is_indexed else LOSSY_TOLERANCE):
            if self.is_indexed and (0, 0, 0) in self.class_colors and len(self.class_colors) > 2:
                self.background_color = 0, 0, 0
            else:
                warnings.append(
                    f"{mask_paths[0].parent}: used the most frequent color, {_format_hex(self.background_color)}, "
                    "as the background"
                )
        with wrap_parse_errors(mask_paths[0].parent):
            self.class_name_by_color = self._assign_class_names(labelmap, class_names)

    def read_mask(self, path: Path, scene: Scene, warnings: list[str]) -> None:
        """Add one instance to a scene for each 8-connected region of an object class.

        Args:
            path: One of `mask_paths`, with the same size as the scene.
            scene: Receives the instances.
            warnings: Receives a message if the mask has colors that are not in `class_colors`.
        """
        values = read_raw_image(path)
        if (size := values.shape[1::-1]) != scene.size:
            image_description = f"{scene.path.name} is {scene.size[0]} x {scene.size[1]}"
            raise InputError(f"{path}: the mask is {size[0]} x {size[1]}, but {image_description}")
        colors, color_indices = _find_unique_colors(values)
        class_map = _find_nearest_colors(colors, self.class_colors)[color_indices]
        if has_inexact_colors := not set(colors) <= set(self.class_colors):
            if (is_flat := _find_flat_pixels(values, len(colors))).mean() < 0.25:
                raise InputError(f"{path}: under 25% of the pixels are in uniform regions, so it is not a mask")
            class_map = _remove_edge_artifacts(class_map, is_flat, self.class_colors.index(self.background_color))
            warnings.append(f"{path}: mapped inexact colors to the nearest class color")
        for class_index in np.unique(class_map):
            if (color := self.class_colors[class_index]) in self.class_name_by_color:
                regions, _ = ndimage.label(class_map == class_index, np.ones((3, 3)))
                for region_id, (rows, columns) in enumerate(ndimage.find_objects(regions), 1):
                    mask = Mask.from_pixels(regions[rows, columns] == region_id, columns.start, rows.start)
                    if mask and (mask.values.sum() >= MIN_REGION_AREA_PX or not has_inexact_colors):
                        scene.instances.append(Instance(mask.extent, self.class_name_by_color[color], mask))

    def _assign_class_names(self, labelmap: dict[Color, str], class_names: dict[int, str]) -> dict[Color, str]:
        """Name each object color from the labelmap or class names, or else by its index or hex code."""
        colors = sorted(set(self.class_colors) - {self.background_color, VOC_VOID_COLOR})
        if labelmap and not self.is_indexed:
            return {color: labelmap.get(color, _format_hex(color)) for color in colors}
        class_names = class_names or dict(enumerate(labelmap.values()))
        if class_names.get(0, "").strip("_").lower() not in BACKGROUND_NAMES:  # mask value 0 is the background
            class_names = {index + 1: name for index, name in class_names.items()}
        object_names = [name for index, name in class_names.items() if index]
        is_binary = len(colors) == 1 or (
            self.is_indexed and colors == [(1, 1, 1), VOID_INDEX_COLOR] and len(object_names) < 2
        )
        if is_binary and len(object_names) < 2 and not (self.is_indexed and 1 < colors[0][0] < 255):
            return dict.fromkeys(colors, object_names[0] if object_names else "object")
        if self.is_indexed:
            index_by_color = {color: color[0] for color in colors if color != VOID_INDEX_COLOR or len(colors) == 1}
        else:
            index_by_voc_color = {_compute_voc_color(index): index for index in range(256)}
            if not (class_names and set(colors) <= set(index_by_voc_color)):
                return {color: _format_hex(color) for color in colors}
            index_by_color = {color: index_by_voc_color[color] for color in colors}
        if class_names and (
            unknown_indices := [index for index in index_by_color.values() if index not in class_names]
        ):
            raise ValueError(
                f"mask value {unknown_indices[0]} is not among the {len(object_names)} classes in the names file"
            )
        return {color: class_names.get(index, str(index)) for color, index in index_by_color.items()}


def _is_mask_directory(name: str) -> bool:
    return bool(MASK_DIRECTORY_PATTERN.fullmatch(name)) or name.lower() in VOC_MASK_DIRECTORIES


def _find_unique_colors(values: np.ndarray) -> tuple[list[Color], np.ndarray]:
    """Return the distinct colors, and each pixel's index into them as [H, W]."""
    if values.ndim == 2:
        gray_values = np.unique(values)
        return [(round(gray),) * 3 for gray in gray_values.tolist()], np.searchsorted(gray_values, values)
    codes = values @ np.array([1 << 32, 1 << 16, 1])
    unique_codes = np.unique(codes)
    colors: list[Color] = [(code >> 32, code >> 16 & 65535, code & 65535) for code in unique_codes.tolist()]
    return colors, np.searchsorted(unique_codes, codes)


def _merge_similar_colors(pixel_counts: Counter[Color], labelmap: dict[Color, str], tolerance: int) -> list[Color]:
    """Extend the labelmap's colors, most frequent first, with each color that is not within `tolerance` of one."""
    class_colors = list(labelmap)
    for color, _ in pixel_counts.most_common():
        if all(np.abs(np.subtract(color, class_color)).max() > tolerance for class_color in class_colors):
            class_colors.append(color)
    return class_colors or [(0, 0, 0)]


def _find_flat_pixels(values: np.ndarray, color_count: int) -> np.ndarray:
    """Return bool [H, W]: the pixels with a uniform 3 x 3 neighborhood, or all pixels if `color_count` <= 2."""
    gradient = np.atleast_3d(cv2.morphologyEx(values.astype(np.float32), cv2.MORPH_GRADIENT, np.ones((3, 3)))).max(2)
    return (gradient <= (40 if color_count > MAX_LOSSLESS_COLORS else LOSSLESS_TOLERANCE)) | (color_count <= 2)


def _remove_edge_artifacts(class_map: np.ndarray, is_flat: np.ndarray, background_index: int) -> np.ndarray:
    """Reassign blurred edges, which can have a third class's color, to the nearest region that has flat pixels."""
    is_object = np.zeros(class_map.shape, bool)
    for class_index in set(np.unique(class_map)) - {background_index}:
        regions, _ = ndimage.label(class_map == class_index, np.ones((3, 3)))
        is_object |= np.isin(regions, regions[is_flat & (regions > 0)])
    if not is_object.any():
        return class_map
    distances, nearest_indices = ndimage.distance_transform_edt(~is_object, return_indices=True)
    return np.where((class_map != background_index) & (distances < 3), class_map[tuple(nearest_indices)], class_map)


def _find_nearest_colors(colors: list[Color], class_colors: list[Color]) -> np.ndarray:
    """Return the index into `class_colors` for each of `colors`."""
    return KDTree(class_colors).query(colors)[1]


def _compute_voc_color(class_index: int) -> Color:
    """VOC distributes the index's bits to red, green and blue in turn, filling each channel from its highest bit."""
    return tuple(sum((class_index >> (3 * bit + channel) & 1) << (7 - bit) for bit in range(3)) for channel in range(3))


def _format_hex(color: Color) -> str:
    return "#" + "".join(f"{value:02x}" for value in color)


def _read_labelmap(path: Path) -> dict[Color, str]:
    """Parse CVAT's labelmap.txt, whose lines are `name:red,green,blue::`."""
    labelmap: dict[Color, str] = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip() and not line.startswith("#"):
            with wrap_parse_errors(f"{path}, line {line_number}"):
                match = LABELMAP_LINE_PATTERN.match(line)
                if not match or max(color := tuple(map(int, match.groups()[1:]))) > 255:
                    raise ValueError("expected name:red,green,blue:: with whole numbers from 0 to 255")
                if labelmap.setdefault(color, name := parse_class_name(match[1])) != name:
                    raise ValueError(f"{name} has the same color as {labelmap[color]}")
    return labelmap
