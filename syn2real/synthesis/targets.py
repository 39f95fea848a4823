"""Descriptions of the objects to render, from YAML, and their height maps."""

from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from cachetools import LRUCache, cached
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from syn2real.config_loading import PRESET_DIRECTORY, read_yaml
from syn2real.errors import InputError, format_error
from syn2real.files import hash_file, hash_value
from syn2real.sonar import shapes

DEFAULT_TARGETS_FILE = PRESET_DIRECTORY / "targets.yaml"
MAX_MESH_BYTES = 200_000_000
MAX_SIZE_M = 20
MESH_POINT_COUNT = 40_000

_accept_scalar = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value, value))
_sort_ends = AfterValidator(lambda ends: tuple(sorted(ends)))
_Size = Annotated[float, Field(ge=0.05, le=MAX_SIZE_M)]
_Burial = Annotated[float, Field(ge=0, le=0.9)]
SizeRange = Annotated[tuple[_Size, _Size], _accept_scalar, _sort_ends]
REQUIRED_FIELDS = {
    "cylinder": {"length", "width"},
    "cone": {"length", "height"},
    "wedge": {"length", "width", "height"},
    "sphere": {"length"},
    "tyre": {"length", "height"},
    "rock": {"length", "height"},
    "mesh": {"mesh"},
}


class Target(BaseModel):
    """One kind of object. A size is a number or a range, in metres.

    Attributes:
        name: The class of its instances, if the detector has a class of that name.
        shape: A cylinder lies on its side. A cone is truncated.
        length: The longest horizontal extent; the diameter of a round shape.
        width: The other horizontal extent; a cylinder's diameter.
        height: The height before burial.
        mesh: A mesh file in metres, with z up, relative to the YAML file.
        burial: The fraction of its height that is under the seabed.
        weight: Its relative frequency.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, str_strip_whitespace=True)

    name: str = Field(min_length=1)
    shape: Literal["cylinder", "cone", "wedge", "sphere", "tyre", "rock", "mesh"] = "mesh"
    length: SizeRange | None = None
    width: SizeRange | None = None
    height: SizeRange | None = None
    mesh: Path | None = None
    burial: Annotated[tuple[_Burial, _Burial], _accept_scalar, _sort_ends] = (0.0, 0.0)
    weight: float = Field(1, gt=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        given = {name for name in ("length", "width", "height", "mesh") if getattr(self, name)}
        if given != REQUIRED_FIELDS[self.shape]:
            raise ValueError(f"shape {self.shape} takes exactly {', '.join(sorted(REQUIRED_FIELDS[self.shape]))}")
        return self

    def sample_height_map(self, rng: np.random.Generator, scale: float, min_size: float) -> np.ndarray:
        """Return the height map of one instance at a random size, yaw and burial, on the simulator's grid.

        Args:
            rng: The random generator.
            scale: Multiplies every size, to render at another resolution than the simulator's.
            min_size: The smallest size after scaling, so that the body covers some samples.
        """
        # One quantile mostly decides all sizes, so that long objects are also wide.
        quantiles = 0.5 * rng.random() + 0.5 * rng.random(3)
        length, width, height = (
            max(min_size, scale * ends[0] * (ends[1] / ends[0]) ** quantile) if ends else 0
            for ends, quantile in zip((self.length, self.width, self.height), quantiles, strict=True)
        )
        yaw_rad = rng.uniform(0, 2 * np.pi)
        match self.shape:
            case "cylinder":
                body = shapes.create_cylinder(length, width / 2, width, yaw_rad, rng.uniform(0, 0.3) * width / length)
            case "cone":
                body = shapes.create_truncated_cone(length / 2, rng.uniform(0.35, 0.7) * length / 2, height, yaw_rad, 0)
            case "wedge":
                body = shapes.create_wedge(length, width, height, yaw_rad, rng.uniform(0, 0.75))
            case "sphere":
                body = shapes.create_torus(length / 2, length / 2, length)
            case "tyre":
                body = shapes.create_torus(length / 2, max(min_size / 2, rng.uniform(0.1, 0.16) * length), height)
            case "rock":
                body = shapes.sample_rock(rng, length / 2)
                body *= height / body.max()
            case "mesh":
                points = load_mesh_points(self.mesh) * scale
                body = shapes.rasterize_points(points * max(1, min_size / points[:, 2].max()), yaw_rad)
        return np.maximum(body - rng.uniform(*self.burial) * body.max(), 0)


def read_targets(path: Path | None) -> tuple[Target, ...]:
    """Read and validate a targets file, and the meshes that it names.

    Args:
        path: A YAML file with a list under `targets`, or one mesh file. None gives the built-in targets.
    """
    path = path or DEFAULT_TARGETS_FILE
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    entries = read_yaml(path).get("targets") if is_yaml else [{"name": path.stem, "mesh": path.name}]
    try:
        targets = TypeAdapter(Annotated[list[Target], Field(min_length=1)]).validate_python(entries)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(["targets", *map(str, first["loc"][:2])])
        raise InputError(f"{path}: {location}: {first['msg'].removeprefix('Value error, ')}") from None
    resolved = tuple(
        target.model_copy(update={"mesh": target.mesh and (path.parent / target.mesh).resolve()}) for target in targets
    )
    for target in resolved:
        if target.mesh:
            load_mesh_points(target.mesh)
    return resolved


def hash_targets(targets: tuple[Target, ...]) -> str:
    """Return a digest that changes with any value or mesh, and not with the files' locations.

    Args:
        targets: From `read_targets`.
    """
    return hash_value([target.model_dump() | {"mesh": target.mesh and hash_file(target.mesh)} for target in targets])


@cached(LRUCache(256), lambda path: (path, path.is_file() and path.stat().st_mtime_ns))
def load_mesh_points(path: Path) -> np.ndarray:
    """Return points on a mesh's surface, of shape (N, 3), with the lowest at z = 0.

    Args:
        path: An STL, OBJ, PLY or OFF file, in metres.
    """
    import trimesh  # slow, and needed only for meshes

    if not path.is_file():
        raise InputError(f"{path}: no such mesh file")
    try:
        if path.stat().st_size > MAX_MESH_BYTES:
            raise ValueError(f"it is over the limit of {MAX_MESH_BYTES:,} bytes")
        mesh = trimesh.load_mesh(path, skip_materials=True)
        points = trimesh.sample.sample_surface(mesh, MESH_POINT_COUNT, seed=0)[0]
    except Exception as error:  # each format's reader raises its own
        raise InputError(f"{path}: cannot read it as a mesh: {format_error(error)}") from None
    extents = np.ptp(points, axis=0)
    if not (0.05 <= extents.max() <= MAX_SIZE_M and extents[2] > 0.01):
        raise InputError(
            f"{path}: its extents are {extents.round(3).tolist()}; expected metres, at most {MAX_SIZE_M}, with z up"
        )
    return points - points.min(axis=0)
