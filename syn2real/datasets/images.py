"""Reads and writes image files, and converts any bit depth or false-color map to 8-bit grayscale."""

import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps

from syn2real.errors import InputError, format_error
from syn2real.files import add_filename_to_errors, hash_value
from syn2real.sonar.intensity import IntensityScale
from syn2real.structures.boxes import Size

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
MAX_PIXELS, MAX_SIDE_PX, MAX_PAGES = 500_000_000, 1_000_000, 2000
MAX_STEM_BYTES = 200  # of a generated file name, which leaves room for its suffixes within the usual limit of 255
CORRUPT_IMAGE_MESSAGE = "the file is corrupt or not an image"

# Colormaps whose luminance does not track echo strength. Copper and sepia rise from black, and need no inversion.
COLORMAP_NAMES = ("jet", "turbo", "rainbow", "viridis", "plasma", "cividis", "opencv jet", "opencv parula")
COLORMAP_SAMPLES_PER_AXIS = 32
COLORMAP_LOOKUP_LEVELS = 64  # per channel
MAX_COLORMAP_ERROR = 25  # the mean RGB distance from a colormap that lossy compression can cause

# Pillow's default limit is smaller than real mosaics.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, 2 * MAX_PIXELS)
# Both libraries log decoding failures, which would duplicate the InputError.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def is_image(path: Path) -> bool:
    """Return whether a path has one of `IMAGE_SUFFIXES`, in any case.

    Args:
        path: Not opened, and need not exist.
    """
    return path.suffix.lower() in IMAGE_SUFFIXES


def is_xtf(path: Path) -> bool:
    """Return whether a path has the suffix of an XTF recording, in any case.

    Args:
        path: Not opened, and need not exist.
    """
    return path.suffix.lower() == ".xtf"


def is_geotiff(path: Path) -> bool:
    """Return whether a file is a TIFF with GeoTIFF tags.

    Args:
        path: An existing file. Its header is read, and its suffix is ignored.
    """
    with _wrap_decode_errors(path):
        if not _is_tiff(path):
            return False
        with tifffile.TiffFile(path) as tiff:
            return tiff.is_geotiff


def get_relative_names(paths: Sequence[Path]) -> list[str]:
    """Return POSIX paths relative to the deepest common directory, so that equal file names remain distinct.

    Args:
        paths: One or more files. Symbolic links are not resolved, since that would change their names.
    """
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    root = os.path.commonpath([path.parent for path in absolute_paths])
    return [path.relative_to(root).as_posix() for path in absolute_paths]


def escape_undecodable_bytes(text: str) -> str:
    """Return text that UTF-8 can encode, in which each invalid byte of a file name is an escape such as `%E9`.

    Args:
        text: A file name, or a message that contains one.
    """
    return re.sub("[\udc80-\udcff]", lambda match: f"%{ord(match[0]) - 0xDC00:02X}", text)


def get_png_name(name: str, *suffixes: str) -> str:
    """Return the relative path of a PNG file derived from an input file. Long names are shortened, and stay distinct.

    Args:
        name: The input file's relative POSIX path.
        *suffixes: Appended after a space each, unless empty.
    """
    parts = [
        part
        if len(encoded := part.encode()) <= MAX_STEM_BYTES
        else f"{encoded[: MAX_STEM_BYTES - 21].decode(errors='ignore')}~{hash_value(part)}"
        for part in escape_undecodable_bytes(name).split("/")
    ]
    return " ".join(["/".join(parts), *filter(None, suffixes)]) + ".png"


def list_pages(path: Path) -> list[int]:
    """Return the indices of a TIFF's pages or an animation's frames, except previews, overviews and masks.

    Args:
        path: An image of at most `MAX_PAGES` pages.
    """
    with _wrap_decode_errors(path):
        if _is_tiff(path):
            with tifffile.TiffFile(path) as tiff:
                pages = (page.aspage() for page in islice(tiff.pages, MAX_PAGES + 1))
                is_auxiliary = [index > 0 and (page.is_reduced or page.is_mask) for index, page in enumerate(pages)]
        else:
            with Image.open(path) as image:  # the further images of an MPO, a JPEG from a camera, are previews
                is_auxiliary = [False] * (1 if image.format == "MPO" else getattr(image, "n_frames", 1))
        if not is_auxiliary:
            raise ValueError(CORRUPT_IMAGE_MESSAGE)
        if len(is_auxiliary) > MAX_PAGES:
            raise ValueError(f"it is over the limit of {MAX_PAGES:,} pages")
    return [index for index, is_skipped in enumerate(is_auxiliary) if not is_skipped]


def read_image_size(path: Path) -> Size:
    """Return the width and height after EXIF orientation, which is the size that annotation tools use.

    Args:
        path: An image of at most `MAX_PIXELS` pixels. Only its header is read.
    """
    with _wrap_decode_errors(path):
        return _read_header(path)[0]


def read_grayscale(path: Path, page_index: int = 0) -> np.ndarray:
    """Read an image as uint8 [H, W], after EXIF orientation.

    Args:
        path: An image of any bit depth, which `to_grayscale` converts.
        page_index: One of `list_pages`.
    """
    values = read_raw_image(path, page_index)
    with _wrap_decode_errors(path):
        return to_grayscale(values)


def read_raw_image(path: Path, page_index: int = 0) -> np.ndarray:
    """Read an image as [H, W] or RGB [H, W, 3] at the file's bit depth, after EXIF orientation.

    Args:
        path: An image of at most `MAX_PIXELS` pixels.
        page_index: One of `list_pages`.
    """
    with _wrap_decode_errors(path):
        _, is_high_bit_depth = _read_header(path, page_index)
        if is_high_bit_depth:  # Pillow truncates 16-bit color to 8 bits, and cannot open float64
            flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
            _, pages = cv2.imdecodemulti(np.memmap(path, mode="r"), flags, range=(page_index, page_index + 1))
            if not pages:
                raise ValueError(CORRUPT_IMAGE_MESSAGE)
            return pages[0] if pages[0].ndim == 2 else pages[0][..., 2::-1]
        with Image.open(path) as image:
            if page_index:
                image.seek(page_index)
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith(("I", "F")):
                return np.asarray(image)
            return np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))


def read_rgb(path: Path) -> np.ndarray:
    """Read an image as uint8 RGB [H, W, 3], after EXIF orientation.

    Args:
        path: An image of at most `MAX_PIXELS` pixels.
    """
    read_image_size(path)  # enforces MAX_PIXELS
    with _wrap_decode_errors(path), Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def write_png(path: Path, image: np.ndarray) -> None:
    """Write a PNG file. The write is not atomic.

    Args:
        path: The destination. Its parent directories are created.
        image: uint8 [H, W] or RGB [H, W, 3].
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with add_filename_to_errors(path):
        Image.fromarray(image).save(path, format="PNG", compress_level=3)


def to_grayscale(values: np.ndarray) -> np.ndarray:
    """Convert an image's values to uint8 amplitudes of shape [H, W].

    Args:
        values: [H, W] or RGB [H, W, 3], as `fit_grayscale_conversion` describes.
    """
    return fit_grayscale_conversion(values)(values)


def fit_grayscale_conversion(
    values: np.ndarray, has_data: np.ndarray | None = None, is_decibels: bool = False
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that converts any part of one image to uint8 [H, W] in the same way.

    Args:
        values: The image or a sample of it, as [H, W] or RGB [H, W, 3]. uint8 RGB is inverted through its colormap if
            it has one, and otherwise converted to luminance. Other types are mapped by an `IntensityScale`.
        has_data: Boolean [H, W] of the pixels to fit to. By default, all of them.
        is_decibels: Whether the file declares decibels.
    """
    if values.dtype != np.uint8:
        values = _average_channels(values)
        scale = IntensityScale.fit(values if has_data is None else values[has_data], is_decibels)
        return lambda part: scale.apply(_average_channels(part))
    if values.ndim == 2:
        return lambda part: part
    if has_data is None:
        row_step, column_step = (1 + side // COLORMAP_SAMPLES_PER_AXIS for side in values.shape[:2])
        samples = values[::row_step, ::column_step].reshape(-1, 3)
    else:
        samples = values[has_data][:: 1 + int(has_data.sum()) // COLORMAP_SAMPLES_PER_AXIS**2]
    if name := _match_colormap(samples) or _match_colormap(_remove_margin_color(samples)):
        return partial(_invert_colormap, name)
    return lambda part: np.asarray(Image.fromarray(part).convert("L"))


def _average_channels(values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return values if values.ndim == 2 else values.mean(2, np.float32)


def _match_colormap(samples: np.ndarray) -> str | None:
    """Return which of `COLORMAP_NAMES` the uint8 RGB samples of shape [N, 3] were drawn with, if any."""
    samples = samples.astype(np.float32)
    if not samples.size:
        return None
    if np.mean(samples[:, 2] > samples[:, 0] + 12) < 0.02 or np.ptp(samples, axis=1).mean() < MAX_COLORMAP_ERROR:
        return None  # every supported colormap starts at blue, and none is gray
    errors = {
        name: np.linalg.norm(samples[:, None] - _load_colormap(name), axis=2).min(1).mean() for name in COLORMAP_NAMES
    }
    best_name = min(errors, key=errors.__getitem__)
    return best_name if errors[best_name] <= MAX_COLORMAP_ERROR else None


def _remove_margin_color(samples: np.ndarray) -> np.ndarray:
    """Drop the most frequent color. Returns no samples if the rest has too few colors to be more than annotation."""
    colors, indices, counts = np.unique(samples, axis=0, return_inverse=True, return_counts=True)
    return samples[indices != counts.argmax()] if len(colors) > 16 else samples[:0]


def _invert_colormap(name: str, image: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(image // (256 // COLORMAP_LOOKUP_LEVELS), 2, 0)
    return _build_inverse_lookup_table(name)[red, green, blue]


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in (b"II", b"MM")


def _read_header(path: Path, page_index: int = 0) -> tuple[Size, bool]:
    """Return the size after EXIF orientation, and whether the bit depth is too high for Pillow."""
    if _is_tiff(path):
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.get(page_index).aspage()
            size = page.imagewidth, page.imagelength
            is_high_bit_depth = bool(np.max(page.bitspersample) > 8 or page.sampleformat == tifffile.SAMPLEFORMAT.INT)
            orientation = page.tags.valueof(ExifTags.Base.Orientation)
    else:
        with Image.open(path) as image:
            size, is_high_bit_depth = image.size, image.mode.startswith("RGB") and ";16B" in str(image.tile)
            # Without the `info` check, getexif() decodes a whole PNG to search for the tag.
            orientation = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation)
    if math.prod(size) > MAX_PIXELS:
        raise ValueError(f"{size[0]} x {size[1]} is over the limit of {MAX_PIXELS:,} pixels")
    if max(size) > MAX_SIDE_PX:
        raise ValueError(f"{size[0]} x {size[1]} is over the limit of {MAX_SIDE_PX:,} pixels on a side; split it")
    return (size[::-1] if orientation in (5, 6, 7, 8) else size), is_high_bit_depth


@contextmanager
def _wrap_decode_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of the three decoders can raise any exception type on a corrupt header
        is_descriptive = isinstance(error, OSError | Image.DecompressionBombError) or type(error) is ValueError
        is_unidentified = isinstance(error, Image.UnidentifiedImageError)
        cause = format_error(error) if is_descriptive and not is_unidentified else CORRUPT_IMAGE_MESSAGE
        raise InputError(f"{path}: cannot read the image: {cause}") from None


@cache
def _load_colormap(name: str) -> np.ndarray:
    """Return uint8 RGB [256, 3]."""
    if name.startswith("opencv"):
        code = getattr(cv2, f"COLORMAP_{name.split()[1].upper()}")
        return cv2.applyColorMap(np.arange(256, dtype=np.uint8), code).reshape(256, 3)[:, ::-1]
    from matplotlib import colormaps  # slow to import, and rarely needed

    return colormaps[name](np.arange(256), bytes=True)[:, :3]


@cache
def _build_inverse_lookup_table(name: str) -> np.ndarray:
    """Return the nearest colormap index for each quantized (red, green, blue)."""
    from scipy.spatial import KDTree

    levels = COLORMAP_LOOKUP_LEVELS
    bin_centers = (np.moveaxis(np.indices((levels,) * 3), 0, 3) + 0.5) * (256 // levels) - 0.5
    return KDTree(_load_colormap(name)).query(bin_centers)[1].astype(np.uint8)
