"""Feature networks, and FID, KID and IS (the paper's Eq. 4 to 6) as functions of their outputs.

Values computed with different feature networks are not comparable.
"""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.layers import ConvNormAct
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate
from torch.nn.utils import fuse_conv_bn_eval
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchmetrics.image.kid import poly_mmd

from syn2real.config import FeatureNetworkName
from syn2real.errors import InputError, format_error
from syn2real.transforms.tensors import images_to_tensor

FEATURE_BATCH_SIZE = 16
# Feature network name -> timm model name, `create_model` options, and input size in pixels.
TIMM_MODELS: dict[str, tuple[str, dict[str, Any], int]] = {
    "timm_inception": ("inception_v3.tv_in1k", {}, 299),
    "dinov2": ("vit_small_patch14_dinov2.lvd142m", {"img_size": 224}, 224),
}
RANDOM_SPLIT_COUNT = 10
MAX_COMPARED_IMAGES = 1000  # per set; the cost of KID is quadratic in it


class FeatureNetwork:
    """A frozen image encoder, on the GPU if there is one.

    Args:
        name: The encoder. "pixels" pools each image to 8 x 8 and needs no weights.
        weights_file: Local weights to load instead of downloading them.

    Raises:
        InputError: The weights cannot be read or downloaded.
    """

    def __init__(self, name: FeatureNetworkName, weights_file: str | None = None) -> None:
        self.name, self.device = name, "cuda" if torch.cuda.is_available() else "cpu"
        if weights_file and not Path(weights_file).is_file():
            raise InputError(f"{weights_file}: no such weights file")
        try:
            self.network: Any = None if name == "pixels" else _load_network(name, weights_file).eval().to(self.device)
        except Exception as error:  # the hub, its HTTP client and the file readers raise unrelated exception types
            if weights_file:
                raise InputError(f"{weights_file}: cannot load it as {name}: {format_error(error)}") from None
            raise InputError(
                f"quality.features: cannot download {name} ({type(error).__name__}); "
                "check the network, give --quality.features_file, or choose pixels"
            ) from None

    @torch.no_grad()
    def __call__(self, images: np.ndarray) -> tuple[Tensor, Tensor]:
        """Encode images in batches.

        Args:
            images: uint8 array of shape (N, H, W) or (N, H, W, 3).

        Returns:
            Features (N, D) and class logits (N, classes), on the CPU. Only the Inception networks have classes;
            for the others the logits have shape (N, 0).
        """
        batches = [images[start : start + FEATURE_BATCH_SIZE] for start in range(0, len(images), FEATURE_BATCH_SIZE)]
        features, logits = zip(
            *(self._forward(images_to_tensor(batch).to(self.device)) for batch in batches), strict=True
        )
        return torch.cat(features).cpu(), torch.cat(logits).cpu()

    def _forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        if self.network is None:
            return adaptive_avg_pool2d(images, 8).flatten(1), images.new_empty(len(images), 0)
        images = (images.expand(-1, 3, -1, -1) + 1) / 2
        if self.name == "inception":
            return self.network((255 * images).round().byte())  # resizes like the original TensorFlow graph
        mean, std = (images.new_tensor(self.network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        images = interpolate((images - mean) / std, TIMM_MODELS[self.name][2], mode="bilinear", antialias=True)
        feature_maps = self.network.forward_features(images.contiguous(memory_format=torch.channels_last))
        features = self.network.forward_head(feature_maps, pre_logits=True)
        return features, self.network.get_classifier()(features)[:, : self.network.num_classes]


def compute_fid(features: Tensor, reference: Tensor) -> float:
    """Compute the Frechet distance (Eq. 4).

    The trace of the matrix square root is computed as a sum of singular values, which is fast for few images.

    Args:
        features: Features of the evaluated images, of shape (N, D).
        reference: Features of the reference images, of shape (M, D).
    """
    centered, centered_reference = ((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in (features, reference))
    sqrt_trace = torch.linalg.svdvals(centered @ centered_reference.T).sum()
    mean_distance = (features.mean(0) - reference.mean(0)).square().sum()
    return float(mean_distance + centered.square().sum() + centered_reference.square().sum() - 2 * sqrt_trace)


def compute_kid(features: Tensor, reference: Tensor) -> float:
    """Compute the standard KID: the unbiased MMD estimate with a cubic polynomial kernel.

    Args:
        features: Features of the evaluated images, of shape (N, D).
        reference: Features of the reference images, of shape (N, D).
    """
    return float(poly_mmd(features, reference))


def compute_kid_rbf(features: Tensor, reference: Tensor) -> float:
    """Compute the paper's biased KID (Eq. 5 and 6), with the median pairwise distance as the RBF kernel's sigma.

    Args:
        features: Features of the evaluated images, of shape (N, D).
        reference: Features of the reference images, of shape (M, D).
    """
    combined = torch.cat([features, reference])
    sigma = torch.pdist(combined).quantile(0.5)
    kernel = torch.exp(-(torch.cdist(combined, combined) ** 2) / (2 * sigma**2 + 1e-12))
    count = len(features)
    return float(kernel[:count, :count].mean() - 2 * kernel[:count, count:].mean() + kernel[count:, count:].mean())


def compute_inception_score(logits: Tensor) -> float:
    """Compute the Inception score, treating all images as one split.

    Args:
        logits: Class logits, of shape (N, classes).
    """
    probabilities = logits.softmax(1)
    kl_terms = torch.xlogy(probabilities, probabilities) - torch.xlogy(probabilities, probabilities.mean(0))
    return float(kl_terms.sum(1).mean().exp())


DISTANCE_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], float]] = {
    "fid": compute_fid,
    "kid": compute_kid,
    "kid_rbf": compute_kid_rbf,
}


def compare_features(sample_features: Tensor, real_features: Tensor) -> dict[str, float]:
    """Compute each distance from half of the real images to the samples and, as a floor, to the other half.

    FID decreases with the image count, so all three sets have the same size.

    Args:
        sample_features: Features of generated images, of shape (N, D).
        real_features: Features of real images, of shape (M, D).

    Returns:
        Each of `DISTANCE_FUNCTIONS` and its "_floor", averaged over random splits, and the set size as "compared".
    """
    count = min(len(sample_features), len(real_features) // 2, MAX_COMPARED_IMAGES)
    rng = torch.Generator().manual_seed(0)
    means = dict.fromkeys([name + suffix for name in DISTANCE_FUNCTIONS for suffix in ("", "_floor")], 0.0)
    for _ in range(RANDOM_SPLIT_COUNT):
        real_indices = torch.randperm(len(real_features), generator=rng)[: 2 * count]
        reference, held_out = real_features[real_indices].double().split(count)
        sample_subset = sample_features[torch.randperm(len(sample_features), generator=rng)[:count]].double()
        for name, compute_distance in DISTANCE_FUNCTIONS.items():
            means[name] += compute_distance(sample_subset, reference) / RANDOM_SPLIT_COUNT
            means[f"{name}_floor"] += compute_distance(held_out, reference) / RANDOM_SPLIT_COUNT
    return means | {"compared": count}


def _load_network(name: FeatureNetworkName, weights_file: str | None) -> torch.nn.Module:
    if name in TIMM_MODELS:
        model_name, options, _ = TIMM_MODELS[name]
        config_overlay = {"file": weights_file} if weights_file else {}
        network = timm.create_model(model_name, True, pretrained_cfg_overlay=config_overlay, **options)
        return _fuse_batch_norm(network.eval())
    sanitized_weights = None
    if weights_file:  # torch-fidelity unpickles without `weights_only`, which would let the file execute code
        sanitized_weights = io.BytesIO()
        torch.save(torch.load(weights_file, "cpu", weights_only=True), sanitized_weights)
        sanitized_weights.seek(0)
    return FeatureExtractorInceptionV3(name, ["2048", "logits_unbiased"], sanitized_weights, verbose=False)


def _fuse_batch_norm(network: Any) -> torch.nn.Module:
    """Fold each batch normalization into the preceding convolution, for speed."""
    blocks: list[Any] = [module for module in network.modules() if isinstance(module, ConvNormAct)]
    for block in blocks:
        block.conv, block.bn = fuse_conv_bn_eval(block.conv, block.bn), block.bn.act
    return network.to(memory_format=torch.channels_last)
