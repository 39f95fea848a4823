"""What a registered MLflow model computes. Stored models import `load_predict_function` from this module by name."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from syn2real.commands.predict import get_inference_metadata
from syn2real.commands.survey_prediction import SurveyPredictor
from syn2real.datasets.formats.predictions import CONTACT_COLUMNS, get_numeric_fields
from syn2real.datasets.images import write_png
from syn2real.errors import InputError
from syn2real.inference.onnx import InferenceMetadata
from syn2real.inference.threshold import MIN_THRESHOLD
from syn2real.models.detector import Detector
from syn2real.models.inpainting import InpaintingDiffusion
from syn2real.models.loading import load_module
from syn2real.structures.masks import Mask
from syn2real.structures.scenes import Instance
from syn2real.survey.reader import SurveyReader
from syn2real.survey.sightings import merge_sightings
from syn2real.training.checkpoints import Checkpoint
from syn2real.transforms.patches import Patch

IMAGE_NAME = "image"


def load_predict_function(checkpoint_path: Path) -> Callable[..., Any]:
    """Return a function whose keyword arguments are the inputs and parameters of the model's signature.

    Args:
        checkpoint_path: A checkpoint of either kind.
    """
    checkpoint = Checkpoint.read(checkpoint_path, None)
    model = load_module(checkpoint)
    if isinstance(model, Detector):
        # An interrupted detector has no validation threshold, and prediction needs none.
        checkpoint.metadata = replace(checkpoint.metadata, threshold=checkpoint.settings.detector.threshold or 1.0)
        return partial(_find_contacts, model, get_inference_metadata(checkpoint))
    if isinstance(model, InpaintingDiffusion):
        return partial(_inpaint_patches, model)
    return lambda seeds: model.sample(seeds.tolist())


def _find_contacts(
    detector: Detector, metadata: InferenceMetadata, image: np.ndarray, min_score: float = -1
) -> pandas.DataFrame:
    """A negative `min_score` gives the threshold that `predict` would use for this image alone."""
    threshold = min_score if min_score >= 0 else metadata.threshold if metadata.has_fixed_threshold else None
    reader = SurveyReader(metadata.object_px, metadata.metres_per_px)
    predictor = SurveyPredictor(
        detector, reader, MIN_THRESHOLD if threshold is None else threshold, metadata.waterfall, False
    )
    with (
        tempfile.TemporaryDirectory() as directory
    ):  # through a file, so that it is read exactly as `predict` reads one
        write_png(path := Path(directory, "image.png"), _validate_image(image))
        predictor.predict_file(path, IMAGE_NAME)
    if predictor.failures:
        raise InputError(predictor.failures[0].replace(str(path), IMAGE_NAME))
    threshold = predictor.choose_threshold() if threshold is None else threshold
    contacts = merge_sightings([contact for contact in predictor.contacts if contact.instance.score >= threshold])
    rows = [
        {"image": IMAGE_NAME, "class": contact.instance.label} | get_numeric_fields(contact) for contact in contacts
    ]
    table = pandas.DataFrame(rows, columns=CONTACT_COLUMNS)
    return table.astype(dict.fromkeys(CONTACT_COLUMNS[2:-1], float) | {"sightings": int})


def _validate_image(image: np.ndarray) -> np.ndarray:
    values = np.array(image.tolist()) if image.dtype == object else image  # a server passes Python integers
    is_valid = values.size and values.ndim >= 2 and values.shape[2:] in ((), (3,)) and values.dtype.kind in "iu"
    if not (is_valid and values.min() >= 0 and values.max() <= 255):
        raise InputError(
            f"image: expected integers from 0 to 255, H x W or H x W x 3; got {values.dtype} {values.shape}"
        )
    return values.astype(np.uint8)


def _inpaint_patches(
    model: InpaintingDiffusion,
    seeds: np.ndarray,
    patches: np.ndarray,
    highlights: np.ndarray,
    shadows: np.ndarray,
    class_indices: np.ndarray,
) -> np.ndarray:
    examples = []
    for pixels, highlight, shadow, class_index, _ in zip(
        patches, highlights, shadows, class_indices, seeds, strict=True
    ):
        if not (mask := Mask.from_pixels(highlight | shadow)) or class_index not in range(len(model.classes)):
            raise InputError(f"each patch needs a highlight or a shadow, and an index into the classes {model.classes}")
        examples.append(Patch(pixels, Instance(mask.extent, model.classes[class_index], mask), highlight, shadow, 1.0))
    return np.stack(model.inpaint(examples, seeds.tolist()))
