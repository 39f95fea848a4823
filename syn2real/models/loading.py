"""Finding the class that a model's settings name, and restoring a model from a checkpoint."""

import importlib
import sys
from pathlib import Path
from typing import Any

from lightning import Callback

from syn2real.config import ModelKind, Settings
from syn2real.datamodules.base import BaseDataModule
from syn2real.errors import InputError, format_error
from syn2real.models.base import BaseModule, UnconditionalGenerator
from syn2real.models.dcgan import DCGAN
from syn2real.models.detector import Detector
from syn2real.models.diffusion import UnconditionalDiffusion
from syn2real.models.inpainting import InpaintingDiffusion
from syn2real.models.mask_rcnn import MaskRCNN
from syn2real.training.checkpoints import Checkpoint

Generator = InpaintingDiffusion | UnconditionalGenerator

# The `network` setting -> the built-in class, and the base class that a `class_path` must have instead.
MODEL_CLASSES: dict[str, tuple[type[BaseModule], type[BaseModule]]] = {
    "painter": (InpaintingDiffusion, InpaintingDiffusion),
    "unet": (UnconditionalDiffusion, UnconditionalGenerator),
    "dcgan": (DCGAN, UnconditionalGenerator),
    "dense": (MaskRCNN, Detector),
    "small": (MaskRCNN, Detector),
    "resnet50_fpn": (MaskRCNN, Detector),
}


def get_model_class(settings: Settings, kind: ModelKind) -> Any:
    """Return the class that `class_path` names, or else the built-in class for `network`.

    Args:
        settings: The settings.
        kind: Which section of them.
    """
    section = getattr(settings, kind)
    built_in_class, base_class = MODEL_CLASSES[section.network]
    if not section.class_path:
        if section.init_args:
            raise InputError(f"{kind}.init_args: needs {kind}.class_path")
        return built_in_class
    model_class = _import_class(f"{kind}.class_path", section.class_path)
    if not (isinstance(model_class, type) and issubclass(model_class, base_class)):
        hint = f", as generator.network is {section.network}" if kind == "generator" else ""
        raise InputError(
            f"{kind}.class_path: {section.class_path} must be a subclass of syn2real.models.{base_class.__name__}{hint}"
        )
    return model_class


def composites_objects(settings: Settings) -> bool:
    """Return whether the detector is the dense MaskRCNN or a subclass, which composites synthetic objects itself.

    Args:
        settings: The settings.
    """
    return settings.detector.network == "dense" and issubclass(get_model_class(settings, "detector"), MaskRCNN)


def create_model(settings: Settings, kind: ModelKind, datamodule: BaseDataModule, **hparams: Any) -> Any:
    """Create the model that the settings name, with its `from_datamodule`.

    Args:
        settings: The settings. Their `init_args` take precedence over `hparams`.
        kind: Which section of them.
        datamodule: The training data.
        hparams: Arguments of `from_datamodule`.
    """
    section, model_class = getattr(settings, kind), get_model_class(settings, kind)
    try:
        return model_class.from_datamodule(datamodule, **hparams | (section.init_args or {}))
    except TypeError as error:
        if section.class_path and "__init__()" in str(error):
            raise InputError(
                f"{kind}.class_path: {format_error(error)}; "
                f"check {kind}.init_args, and that it passes **kwargs to its base class"
            ) from None
        raise


def create_callbacks(settings: Settings) -> list[Callback]:
    """Create the callbacks that `trainer.callbacks` names.

    Args:
        settings: The settings.
    """
    callbacks = []
    for spec in settings.trainer.callbacks or []:
        callback_class = _import_class("trainer.callbacks", class_path := spec["class_path"])
        if not (isinstance(callback_class, type) and issubclass(callback_class, Callback)):
            raise InputError(f"trainer.callbacks: {class_path} must be a subclass of lightning.Callback")
        try:
            callbacks.append(callback_class(**spec.get("init_args", {})))
        except Exception as error:  # the class is the user's
            raise InputError(f"trainer.callbacks: cannot create {class_path}: {format_error(error)}") from None
    return callbacks


def load_module(checkpoint: Checkpoint) -> Any:
    """Return a checkpoint's model with its averaged weights, in evaluation mode, on the GPU if there is one.

    Args:
        checkpoint: A checkpoint of either kind.
    """
    try:
        model_class = get_model_class(checkpoint.settings, checkpoint.metadata.kind)
    except InputError as error:
        raise InputError(f"{checkpoint.name}: {error}") from None
    model = checkpoint.create_module(model_class)
    if checkpoint.metadata.threshold is not None:
        model.threshold = checkpoint.metadata.threshold
    return model


def _import_class(setting: str, class_path: str) -> object:
    module_name, _, class_name = class_path.rpartition(".")
    if "__main__" in module_name.split("."):  # importing it would run a program
        raise InputError(f"{setting}: {class_path} must be defined in an importable module, not in __main__")
    # The `syn2real` script does not have the working directory on its path, as `python -m syn2real` has.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    try:
        return getattr(importlib.import_module(module_name), class_name)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(f"{setting}: cannot import {class_path}: {format_error(error)}") from None
