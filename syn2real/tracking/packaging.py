"""Packaging a checkpoint as an MLflow model: models-from-code, with a signature, an example and requirements."""

import io
import shutil
import sys
import tempfile
import zipfile
from functools import cache
from importlib.metadata import requires, version
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from packaging.requirements import Requirement

from syn2real.datasets.formats.predictions import CONTACT_COLUMNS
from syn2real.sonar.simulator import simulate_scene
from syn2real.training.checkpoints import Checkpoint

MODEL_FORMAT_VERSION = 1
PACKAGE_DIRECTORY = Path(__file__).parents[1]
COLUMN_TYPES = {"image": "string", "class": "string", "sightings": "long"}


def save_mlflow_model(checkpoint: Checkpoint, checkpoint_path: Path, directory: Path) -> None:
    """Write an MLflow model that contains the checkpoint. Loading it unpickles nothing.

    Args:
        checkpoint: The checkpoint.
        checkpoint_path: Its file.
        directory: The model's directory, which must not exist.
    """
    signature, input_example = _describe_interface(checkpoint)
    with tempfile.TemporaryDirectory() as temporary_directory:
        # MLflow reads an artifact's path as a URI, so one that contains % or # must be copied.
        copied_path = shutil.copy(checkpoint_path, temporary_directory)
        _write_code(checkpoint, code_path := Path(temporary_directory, "code.zip"))
        mlflow.pyfunc.save_model(
            directory,
            python_model=str(Path(__file__).with_name("model_code.py")),
            artifacts={"checkpoint": copied_path, "code": str(code_path)},
            signature=signature,
            input_example=input_example,
            pip_requirements=[*_list_requirements()],
            metadata={"format": MODEL_FORMAT_VERSION, "kind": checkpoint.metadata.kind},
        )


@cache
def _list_requirements() -> list[str]:
    """Pin syn2real's dependencies. The package is in the model: by its name, pip could install an unrelated one."""
    requirements = map(Requirement, requires("syn2real") or [])
    return [f"{item.name}=={version(item.name).partition('+')[0]}" for item in requirements if not item.marker]


@cache
def _zip_package() -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for file in sorted(PACKAGE_DIRECTORY.rglob("*")):
            if "__pycache__" not in file.parts:
                archive.write(file, file.relative_to(PACKAGE_DIRECTORY.parent))
    return buffer.getvalue()


def _write_code(checkpoint: Checkpoint, path: Path) -> None:
    class_path = checkpoint.metadata.settings[f"{checkpoint.metadata.kind}.class_path"] or ""
    path.write_bytes(_zip_package())
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        if class_path.count(".") == 1 and (module := sys.modules.get(class_path.partition(".")[0])):
            archive.write(str(module.__file__), f"{module.__name__}.py")


def _describe_interface(checkpoint: Checkpoint) -> tuple[ModelSignature, dict[str, Any]]:
    """Return the signature and the input example. No real image is used, since the model may be shared."""
    hparams, seeds = checkpoint.content["hyper_parameters"], np.arange(1)
    if checkpoint.metadata.kind == "detector":
        # Only this tensor type admits any number of dimensions, and so both greyscale and RGB.
        inputs = Schema([TensorSpec(np.dtype(object), (-1,), "image")])
        outputs = Schema([ColSpec(COLUMN_TYPES.get(name, "double"), name) for name in CONTACT_COLUMNS])
        image = simulate_scene(np.random.default_rng(0), 192, 64, objects=1).image
        return ModelSignature(inputs, outputs, ParamSchema([ParamSpec("min_score", "double", -1.0)])), {"image": image}
    example: dict[str, Any] = {"seeds": seeds}
    if checkpoint.settings.generator.network == "painter":
        width, height = hparams["patch_size"]
        shape: tuple[int, ...] = 1, height, width
        highlights, shadows = np.zeros((2, *shape), bool)
        highlights[0, height // 2 - 2 : height // 2 + 2, width // 2 - 6 : width // 2 - 3] = True
        shadows[0, height // 2 - 2 : height // 2 + 2, width // 2 - 3 : width // 2 + 6] = True
        patches = np.random.default_rng(0).integers(50, 90, shape, np.uint8)
        example |= {"patches": patches, "highlights": highlights, "shadows": shadows, "class_indices": 0 * seeds}
    else:
        shape = 1, hparams["image_px"], hparams["image_px"], *([3] if hparams["image_channels"] == 3 else [])
    inputs = Schema([TensorSpec(values.dtype, (-1, *values.shape[1:]), name) for name, values in example.items()])
    return ModelSignature(inputs, Schema([TensorSpec(np.dtype(np.uint8), (-1, *shape[1:]))])), example
