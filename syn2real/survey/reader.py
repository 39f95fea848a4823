"""Opening of any supported input file as a `Survey`, and the ground size of its pixels."""

import math
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from syn2real.datasets.images import is_geotiff, is_image, is_xtf
from syn2real.errors import InputError
from syn2real.structures.scenes import Scene
from syn2real.survey.frames import Survey

ASSUMED_OBJECT_M = 2.0
INSTALL_COMMAND = "pip install 'syn2real[survey]'"


@dataclass
class SurveyReader:
    """Opens images, XTF recordings and georeferenced mosaics at a detector's working scale.

    Attributes:
        object_px: Median size of the training objects, in working pixels.
        pixel_m: Ground size of a working pixel. If None, objects are assumed to be `ASSUMED_OBJECT_M` long.
        scale: Working pixels per file pixel. Overrides `pixel_m`.
        crs: Coordinate system of recordings whose navigation is in meters, and of mosaics that name none.
        warnings: Accumulated warnings about the files opened so far.
    """

    object_px: float
    pixel_m: float | None
    scale: float | None = None
    crs: str | None = None
    warnings: list[str] = field(default_factory=list)
    _has_warned_about_scale: bool = False

    def __post_init__(self) -> None:
        if self.crs and _are_installed("pyproj"):
            from syn2real.survey.navigation import create_wgs84_transformer

            create_wgs84_transformer(self.crs)  # reject an invalid `crs` once instead of for each file

    def __call__(self, path: Path) -> Survey:
        """Open a file and append its warnings to `warnings`.

        Args:
            path: An image, XTF recording or GeoTIFF.
        """
        survey = self.open_file(path)
        self.warnings += survey.warnings
        return survey

    def open_file(self, path: Path) -> Survey:
        """Open a file without recording its warnings.

        Args:
            path: An image, XTF recording or GeoTIFF.
        """
        # The optional `survey` dependencies are imported only for files that need them.
        if is_xtf(path):
            if not _are_installed("pyxtf", "pyproj"):
                raise InputError(f"{path}: XTF needs the survey extra: {INSTALL_COMMAND}")
            from syn2real.survey.recording import open_recording

            try:
                return open_recording(path, self._resolve_pixel_m(), self.scale, self.crs)
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}") from None
        if not _may_be_georeferenced(path):
            return Survey.from_image(path)
        if not _are_installed("rasterio", "pyproj"):
            return Survey.from_image(path, [f"{path}: searched as a plain image; for positions, {INSTALL_COMMAND}"])
        from syn2real.survey.mosaic import open_mosaic
        from syn2real.survey.raster import Raster

        if (raster := Raster(path, self.crs)).is_georeferenced:
            return open_mosaic(raster, self._resolve_pixel_m(), self.scale)
        cause = "has no geotransform" if raster.transform.is_identity else "names no coordinate system (pass --crs)"
        return Survey.from_image(path, [f"{path}: {cause}, so it is searched as a plain image"])

    def _resolve_pixel_m(self) -> float:
        pixel_m = self.pixel_m or ASSUMED_OBJECT_M / self.object_px
        if not (self.pixel_m or self.scale or self._has_warned_about_scale):
            self._has_warned_about_scale = True
            self.warnings.insert(
                0,
                f"The training images' scale is unknown, so objects are assumed to be about {ASSUMED_OBJECT_M:g} m "
                f"long: {pixel_m:.3f} m per pixel. Pass --object_m to predict, or train with --dataset.metres_per_px",
            )
        return pixel_m


def read_pixel_sizes(scenes: list[Scene]) -> None:
    """Set `metres_per_px` of georeferenced scenes. Does nothing without the `survey` extra.

    Args:
        scenes: Modified in place.
    """
    if _are_installed("rasterio", "pyproj"):
        for scene in (scene for scene in scenes if _may_be_georeferenced(scene.path)):
            from syn2real.survey.raster import Raster

            if (raster := Raster(scene.path)).is_georeferenced:
                scene.metres_per_px = math.sqrt(math.prod(raster.pixel_m))


def _may_be_georeferenced(path: Path) -> bool:
    """Return whether a file has GeoTIFF tags, or a sidecar from which GDAL may read a geotransform."""
    if is_geotiff(path):
        return True
    if not is_image(path):
        return False
    suffix = path.suffix.lower()
    world_suffixes = f"{suffix[:2]}{suffix[-1]}w", f"{suffix}w", ".wld"
    if any(path.with_suffix(case(name)).is_file() for name in world_suffixes for case in (str.lower, str.upper)):
        return True
    # GIS programs also write this file just to cache statistics.
    metadata_path = Path(f"{path}.aux.xml")
    return metadata_path.is_file() and b"<GeoTransform" in metadata_path.read_bytes()


def _are_installed(*modules: str) -> bool:
    return all(map(find_spec, modules))
