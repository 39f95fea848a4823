"""A timm network truncated at stride 16 and read at stride 4, which suits objects of a few dozen pixels."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from syn2real.errors import InputError, format_error
from syn2real.structures.boxes import MAX_RANGE_VALUE, MIN_RANGE_VALUE, UNKNOWN_RANGE

CHANNELS = 64
RANGE_BANDS = 8
STRIDES = [4, 8, 16]
PROBE_SIZES = ((16, 16), (48, 80))  # the smallest padded tile, and one that is not square


class Backbone(nn.Module):
    """A feature pyramid of which only the finest level is computed.

    Args:
        name: A timm model.
        uses_range: Whether images have a second channel, of range from the nadir.
    """

    def __init__(self, name: str, uses_range: bool) -> None:
        super().__init__()
        check_backbone(name)
        self.body = create_body(name)
        self.laterals = nn.ModuleList(nn.Conv2d(width, CHANNELS, 1) for width in self.body.feature_info.channels())
        self.smooth = nn.Sequential(nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False), nn.BatchNorm2d(CHANNELS))
        self.by_range = RangeEmbedding() if uses_range else None

    def forward(self, images: Tensor) -> Tensor:
        """Return features of shape (N, 64, H / 4, W / 4).

        Args:
            images: Normalised images, of shape (N, C, H, W).
        """
        levels = self.body(images[:, :1].contiguous(memory_format=torch.channels_last))
        *finer_levels, merged = (lateral(level) for lateral, level in zip(self.laterals, levels, strict=True))
        for level in reversed(finer_levels):
            merged = level + interpolate(merged, level.shape[-2:])
        features = self.smooth(merged)
        return features + self.by_range(images[:, 1:]) if self.by_range else features


class RangeEmbedding(nn.Module):
    """A learned feature offset for each range, since shadows and clutter both vary with range."""

    def __init__(self) -> None:
        super().__init__()
        self.offsets = nn.Linear(RANGE_BANDS, CHANNELS)

    def forward(self, range_channel: Tensor) -> Tensor:
        """Return offsets of shape (N, 64, 1, W / 4).

        Args:
            range_channel: The uint8 range values divided by 255, of shape (N, 1, H, W).
        """
        values = (255 * range_channel[:, 0, :1, 2::4, None]).round()  # one row, at the features' stride
        # The square root narrows the bands near the nadir, where appearance changes fastest.
        position = ((values - MIN_RANGE_VALUE) / (MAX_RANGE_VALUE - MIN_RANGE_VALUE)).clamp(min=0).sqrt()
        bands = torch.exp(-((position * (RANGE_BANDS - 1) - torch.arange(RANGE_BANDS, device=position.device)) ** 2))
        return self.offsets(bands * (values != UNKNOWN_RANGE)).permute(0, 3, 1, 2)


def create_body(name: str, **options: Any) -> Any:
    """Return a one-channel timm feature extractor without its last stage.

    Args:
        name: A timm model.
        options: Further parameters of `timm.create_model`.
    """
    return timm.create_model(name, features_only=True, out_indices=(-4, -3, -2), in_chans=1, **options)


@cache
def check_backbone(name: str) -> None:
    """Raise InputError unless a timm model gives (N, C, H, W) features at strides 4, 8 and 16 for any input size.

    Args:
        name: A timm model. Nothing is downloaded.
    """
    if not timm.is_model(name):
        raise InputError(f"detector.backbone: timm has no model called {name}")
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), _suppress_warnings():
            body = create_body(name).eval()
            if (strides := body.feature_info.reduction()) != STRIDES:
                raise ValueError(f"its strides are {strides}")
            for height, width in PROBE_SIZES:
                shapes = [tuple(level.shape[1:]) for level in body(torch.zeros(1, 1, height, width))]
                widths = body.feature_info.channels()
                if shapes != [
                    (c, height // stride, width // stride) for c, stride in zip(widths, STRIDES, strict=True)
                ]:
                    raise ValueError(f"a {width} x {height} input gives features of shapes {shapes}")
    except Exception as error:  # each of timm's architectures fails in its own way
        raise InputError(
            f"detector.backbone: {name} does not give features at strides 4, 8 and 16 for any input size "
            f"({format_error(error)}); choose a convolutional network such as resnet18"
        ) from None


def load_backbone_weights(name: str, pretrained: bool, file: str | None) -> dict[str, Tensor]:
    """Return the initial weights of `Backbone.body`.

    Args:
        name: A timm model.
        pretrained: Whether to download its published weights if there is no `file`. Otherwise they are random.
        file: A local copy of those weights.
    """
    check_backbone(name)
    if file and not Path(file).is_file():
        raise InputError(f"{file}: no such weights file")
    try:
        with _suppress_warnings():
            overlay = {"file": file} if file else {}
            return create_body(name, pretrained=pretrained or bool(file), pretrained_cfg_overlay=overlay).state_dict()
    except Exception as error:  # the hub's, its HTTP client's and the readers' errors have no common base class
        if file:
            raise InputError(f"{file}: cannot load it as {name}: {format_error(error)}") from None
        raise InputError(
            f"timm/{name}: cannot get the weights from the Hugging Face hub ({type(error).__name__}); "
            "check the name and the network, or give --detector.backbone_file"
        ) from None


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """timm logs a warning for the truncated layers, and the hub client one for every retry."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
