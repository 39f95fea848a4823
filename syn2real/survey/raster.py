"""Access to a georeferenced image through GDAL: its coordinates, and windows of it as 8-bit amplitudes."""

import math
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rasterio
from pyproj import CRS
from pyproj.exceptions import CRSError, ProjError
from rasterio.enums import ColorInterp
from rasterio.errors import NodataShadowWarning, NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.windows import Window

from syn2real.datasets.images import escape_undecodable_bytes, fit_grayscale_conversion, list_pages
from syn2real.errors import InputError, format_error
from syn2real.files import read_text
from syn2real.sonar.measurement import PixelWindow
from syn2real.structures.boxes import Size
from syn2real.survey.navigation import WGS84_GEOD, create_wgs84_transformer

# Other drivers would follow references in the file to other files or to the network.
DRIVERS = ["GTiff", "PNG", "JPEG", "JP2OpenJPEG", "BMP", "GIF", "WEBP", "PNM"]
CACHE_BYTES = 256 << 20
STRIP_PIXELS = 4_000_000  # read at once, at the file's resolution
SAMPLE_SIDE_PX = 1024  # of the decimated image that the intensity conversion is fitted to


class Raster:
    """A georeferenced image's metadata. Pixels are read on demand.

    `is_georeferenced` is true if there is a coordinate system and a geotransform. Only then is `pixel_m`, the ground
    width and height of a pixel, set.

    Args:
        path: A GeoTIFF, or an image with a world file. Raises `InputError` if it is unreadable.
        default_crs: Used if neither the file nor a sidecar names a coordinate system.
    """

    def __init__(self, path: Path, default_crs: str | None = None) -> None:
        self.path = path
        with self._use_dataset() as dataset:
            self.size, self.transform = (dataset.width, dataset.height), dataset.transform
            self._bands = [band for band in dataset.indexes if dataset.colorinterp[band - 1] != ColorInterp.alpha]
            crs = self._read_crs(dataset, default_crs)
            self.is_georeferenced = crs is not None and not self.transform.is_identity
            if self.is_georeferenced:
                self._wgs84_transformer = create_wgs84_transformer(crs)
                # Geodesic distances, since projections distort scale and degrees of longitude and latitude differ.
                x, y = self.size[0] / 2, self.size[1] / 2
                center = self.to_wgs84(x, y)
                self.pixel_m = [
                    WGS84_GEOD.inv(*center, *self.to_wgs84(*neighbor))[2] for neighbor in ((x + 1, y), (x, y + 1))
                ]
                if not all(0 < side < math.inf for side in self.pixel_m):
                    raise ValueError("its coordinates are not valid geographic positions")

    @cached_property
    def gdal_path(self) -> Path:
        """The file's absolute path, or a link to it if that is not UTF-8, which GDAL requires."""
        path = self.path.absolute()
        if escape_undecodable_bytes(str(path)) == str(path):
            return path
        self._link_directory = tempfile.TemporaryDirectory()  # deleted with this object
        for sibling in path.parent.iterdir():
            if sibling.name.startswith(f"{path.stem}.") or sibling == path:  # the file and its sidecars
                suffixes = sibling.name.removeprefix(path.stem)
                Path(self._link_directory.name, f"mosaic{suffixes}").symlink_to(sibling)
        return Path(self._link_directory.name, f"mosaic{path.suffix}")

    def to_wgs84(self, x: float, y: float) -> tuple[float, float]:
        """Return the longitude, from -180 to 180, and the latitude of a point, in degrees.

        Args:
            x: Column in the file.
            y: Row in the file.
        """
        a, b, c, d, e, f = self.transform[:6]
        longitude, latitude = self._wgs84_transformer.transform(a * x + b * y + c, d * x + e * y + f)
        return (longitude + 180) % 360 - 180, latitude

    def describe_unread_data(self) -> str | None:
        """Return an error message if the file has pages or bands that `read_window` omits."""
        if self.path.suffix.lower() in (".tif", ".tiff") and (page_count := len(list_pages(self.path))) > 1:
            return f"{self.path}: only page 1 of this mosaic's {page_count} was read; save each as its own file"
        # A fourth band is usually an alpha band that is not marked as one.
        if len(self._bands) not in (1, 3, 4):
            unread_count = len(self._bands) - (3 if len(self._bands) > 3 else 1)
            return (
                f"{self.path}: the last {unread_count} of {len(self._bands)} bands were not read; save each as a file"
            )
        return None

    def read_window(self, window: PixelWindow, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """Return a region's uint8 amplitudes, and the boolean mask of what the file marks as data.

        Values are converted before they are averaged, since an average of false colors or of outliers is meaningless.

        Args:
            window: The region, in pixels of the file.
            size: The width and height to resample it to.
        """
        x0, y0, x1, y1 = window
        strip_height, strips = max(1, STRIP_PIXELS // (x1 - x0)), []
        with self._use_dataset() as dataset:
            for top in range(y0, y1, strip_height):
                values, mask = self._read_values(dataset, window=Window(x0, top, x1 - x0, min(strip_height, y1 - top)))
                strips.append(_resize(np.dstack([self._convert_to_grayscale(values), mask]), (size[0], len(mask))))
        pixels, mask = cv2.split(_resize(np.vstack(strips), size))
        return pixels, mask > 127

    @cached_property
    def _convert_to_grayscale(self) -> Callable[[np.ndarray], np.ndarray]:
        """One conversion for the whole file, so that its frames agree."""
        with self._use_dataset() as dataset:
            if dataset.dtypes[0] == "uint8" and len(self._bands) < 3 and not _has_palette(dataset):
                return lambda values: values
            step = math.sqrt(math.prod(self.size)) / SAMPLE_SIDE_PX
            shape = tuple(math.ceil(side / max(1, step)) for side in self.size[::-1])
            values, mask = self._read_values(dataset, out_shape=shape)
            return fit_grayscale_conversion(values, mask > 0, (dataset.units[0] or "").lower() in ("db", "decibel"))

    def _read_values(self, dataset: DatasetReader, **options: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return values of shape (H, W) or (H, W, 3), and a uint8 mask that is 0 where every band is missing."""
        bands = self._bands[: 3 if len(self._bands) >= 3 else 1]
        values, mask = np.dstack([dataset.read(band, **options) for band in bands]), dataset.dataset_mask(**options)
        if values.dtype.kind == "c":
            values = np.abs(values)
        if values.dtype.kind == "f":
            mask[~np.isfinite(values).all(2)] = 0
        if _has_palette(dataset):
            colormap = dataset.colormap(1)
            values = np.array([colormap[index][:3] for index in range(len(colormap))], np.uint8)[values[..., 0]]
        elif values.dtype != np.uint8 and (dataset.scales[0], dataset.offsets[0]) != (1, 0):
            values = values * dataset.scales[0] + dataset.offsets[0]
        return values[..., 0] if values.shape[2] == 1 else values, (mask > 0) * np.uint8(255)

    def _read_crs(self, dataset: DatasetReader, default_crs: str | None) -> CRS | None:
        definitions = [dataset.crs.to_wkt()] if dataset.crs else []
        if not definitions:  # survey programs write a .prj beside the world file, which GDAL does not read
            paths = (self.path.with_suffix(suffix) for suffix in (".prj", ".PRJ"))
            definitions = [read_text(path) for path in paths if path.is_file()]
        for definition in filter(None, [*definitions, default_crs]):
            try:
                crs = CRS.from_user_input(definition)
            except CRSError:
                raise ValueError("its coordinate system, or that of its .prj file, is invalid") from None
            if crs.is_projected or crs.is_geographic:
                return crs
        return None

    @contextmanager
    def _use_dataset(self) -> Iterator[DatasetReader]:
        try:
            with warnings.catch_warnings(), rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES):
                for category in (NotGeoreferencedWarning, NodataShadowWarning):
                    warnings.simplefilter("ignore", category)
                yield _open_dataset(self)
        except (RasterioError, ProjError, ValueError) as error:
            raise InputError(f"{self.path}: cannot read the mosaic: {format_error(error.__cause__ or error)}") from None


@lru_cache(maxsize=1)
def _open_dataset(raster: Raster) -> DatasetReader:
    """Keep the latest file open, or each frame of a PNG or JPEG would decode it again from the start."""
    for driver in DRIVERS:
        try:
            # Overviews are averages, which would mislead the fit of the intensity conversion.
            return rasterio.open(raster.gdal_path, driver=driver, OVERVIEW_LEVEL="NONE")
        except RasterioError as error:
            if "not recognized as" not in str(error):
                raise
    raise ValueError("GDAL does not support its format; save it as a GeoTIFF")


def _has_palette(dataset: DatasetReader) -> bool:
    return dataset.colorinterp[0] == ColorInterp.palette


def _resize(image: np.ndarray, size: Size) -> np.ndarray:
    is_smaller = math.prod(size) < math.prod(image.shape[:2])
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if is_smaller else cv2.INTER_LINEAR)
