"""Labelled synthetic sonar images, and a measurement of whether they improve a detector.

Each command is a function of this package. The LightningModules are in `syn2real.models`, and the
LightningDataModules in `syn2real.datamodules`.
"""

import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING

from syn2real import errors
from syn2real.api import evaluate, export, generate, label, load_model, predict, prepare, report, run, study, train, ui

# These libraries read their telemetry settings at import, which no module above triggers.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")  # it would show a bar for every local copy
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # the URL may contain a password

__all__ = [
    "datamodules",
    "errors",
    "evaluate",
    "export",
    "generate",
    "label",
    "load_model",
    "models",
    "predict",
    "prepare",
    "report",
    "run",
    "study",
    "train",
    "ui",
]

if TYPE_CHECKING:
    from syn2real import datamodules, models
else:

    def __getattr__(name: str) -> ModuleType:
        # These two packages import torch, which takes seconds.
        if name in ("datamodules", "models"):
            return importlib.import_module(f"syn2real.{name}")
        raise AttributeError(f"module 'syn2real' has no attribute {name!r}")
