"""Exporting a detector to ONNX, and running it in ONNX Runtime. docs/deployment.md describes the file."""

import json
import warnings
from dataclasses import asdict, dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from syn2real.errors import InputError, format_error
from syn2real.files import check_format_version, write_atomically
from syn2real.inference.tiled import to_instances
from syn2real.structures.scenes import Instance
from syn2real.transforms.preprocessing import PreprocessingConfig

ONNX_FORMAT_VERSION = 3
METADATA_KEY = "syn2real"
OUTPUT_NAMES = ("boxes", "labels", "scores", "masks")


@dataclass(frozen=True)
class InferenceMetadata:
    """What `predict` needs besides the network. The field names are keys of the ONNX metadata.

    Attributes:
        run_id: The MLflow run that trained the detector.
        threshold: The score chosen on validation scenes, or fixed in the settings.
        waterfall: The `dataset.waterfall` setting that it was trained with.
        metres_per_px: Size of a pixel at working scale, if known.
        object_px: Median size of the training objects at working scale.
        has_fixed_threshold: Whether `predict` uses `threshold`, instead of choosing one on each survey.
    """

    run_id: str
    threshold: float
    waterfall: bool | None
    metres_per_px: float | None
    object_px: float
    has_fixed_threshold: bool = False


class OnnxDetector:
    """A Predictor that runs an exported file on the CPU.

    Args:
        path: A file from `write_onnx`.
    """

    def __init__(self, path: Path) -> None:
        _check_installed(path, "onnxruntime")
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        model = path.read_bytes()
        try:
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
            stored = json.loads(self._session.get_modelmeta().custom_metadata_map[METADATA_KEY])
        except Exception as error:  # onnxruntime's errors have no common base class
            raise InputError(f"{path}: not a detector from `syn2real export`: {format_error(error)}") from None
        check_format_version(path, stored["format"], ONNX_FORMAT_VERSION)
        stored.setdefault("has_fixed_threshold", True)  # formats 1 and 2 do not say, so they keep their threshold
        self.metadata = InferenceMetadata(**{field.name: stored[field.name] for field in fields(InferenceMetadata)})
        self.classes, self.chip_px, self.uses_range = stored["classes"], stored["chip_px"], stored["reads_range"]
        self.preprocessing = PreprocessingConfig.from_dict(stored["framing"])
        self.single_pass = stored.get("looks_once", False)  # format 1 always used test-time augmentation

    def predict_tile(self, tile: np.ndarray, min_score: float, with_masks: bool) -> list[Instance]:
        """Return the detections in one tile.

        Args:
            tile: uint8 at working scale, of shape (H, W), or (H, W, 2) if `uses_range`.
            min_score: The lowest score returned.
            with_masks: Whether to compute masks.
        """
        inputs = {"tile": np.ascontiguousarray(np.atleast_3d(tile)), "min_score": np.array(min_score, np.float32)}
        names = OUTPUT_NAMES if with_masks else OUTPUT_NAMES[:-1]
        return to_instances(dict(zip(names, self._session.run(list(names), inputs), strict=True)), self.classes)


def write_onnx(detector: Any, metadata: InferenceMetadata, path: Path) -> None:
    """Export the network for one tile, with the metadata that OnnxDetector reads.

    Args:
        detector: A MaskRCNN of the `dense` or `small` architecture.
        metadata: Stored in the file.
        path: The file to write.
    """
    _check_installed(path, "onnx")
    import onnx

    tile = torch.randint(256, (120, 136, 1 + detector.uses_range), generator=torch.Generator().manual_seed(0))
    stored = {
        "format": ONNX_FORMAT_VERSION,
        "classes": detector.classes,
        "chip_px": detector.chip_px,
        "reads_range": detector.uses_range,
        "looks_once": detector.single_pass,
        "framing": detector.preprocessing.to_dict(),
    } | asdict(metadata)
    # The tracer warns about every tensor shape that is converted to a number.
    with write_atomically(path) as temporary_path, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _TileNetwork(detector.cpu()).eval(),
            (tile.to(torch.uint8), torch.tensor(0.0)),
            temporary_path,
            input_names=["tile", "min_score"],
            output_names=list(OUTPUT_NAMES),
            dynamic_axes={"tile": {0: "height", 1: "width"}} | {name: {0: "contacts"} for name in OUTPUT_NAMES},
            opset_version=17,
            dynamo=False,  # torchvision's detection modules support tracing, but not torch.export
        )
        model = onnx.load(temporary_path, format="protobuf")
        onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(stored)})
        onnx.save(model, temporary_path, format="protobuf")


class _TileNetwork(nn.Module):
    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, tile: Tensor, min_score: Tensor) -> tuple[Tensor, ...]:
        (detections,) = self.detector([tile.permute(2, 0, 1).float() / 255], min_score=min_score)
        return tuple(detections[name] for name in OUTPUT_NAMES)


def _check_installed(path: Path, module_name: str) -> None:
    if not find_spec(module_name):
        raise InputError(f"{path}: ONNX needs the onnx extra: pip install 'syn2real[onnx]'")
