"""Generator evaluation: fidelity, memorization, noise (the paper's Table II) and object reconstruction rate (ORR)."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize, unfold
from torchvision.transforms.v2.functional import gaussian_blur

from syn2real.datamodules.images import ImageArrays
from syn2real.metrics.features import FeatureNetwork, compare_features, compute_inception_score
from syn2real.transforms.tensors import images_to_tensor

MAX_EVALUATED_IMAGES = 2000  # applies to real and generated images separately
MIN_COMPARED_IMAGES = 2  # per set, for FID and KID
MAX_NEIGHBOR_SHIFT_FRACTION = 1 / 8  # of the image side, in each direction
MAX_NEIGHBOR_IMAGE_PX = 64  # larger images are downsampled: the search cost grows with the side's fourth power
MIN_ORR_SEABED_CHIPS = 8
BIDIRECTIONAL_SHADOW_PENALTY = 0.1  # on Youden's index, so both directions are accepted only if real chips need it


class GeneratorEvaluator:
    """Computes the metrics of generated samples, each with a reference value that is computed once on real images.

    Args:
        real: Real training, validation and empty seabed images.
        network: Encoder for FID, KID and IS.
    """

    def __init__(self, real: ImageArrays, network: FeatureNetwork) -> None:
        self.real, self.network = real, network
        images = np.concatenate([real.train, real.validation])
        images = np.random.default_rng(0).permutation(images)[:MAX_EVALUATED_IMAGES]
        self.real_features, self.real_logits = network(images)
        self.validation_similarity = find_nearest_neighbors(real.validation[:MAX_EVALUATED_IMAGES], real.train)[0]
        self.reference_metrics = {f"{name}_real": value for name, value in compute_noise_metrics(images).items()}
        self.reference_metrics["nearest_real"] = float(self.validation_similarity.mean())
        # The probability that a new real image is more similar to the training set than every validation image is.
        self.reference_metrics["copied_by_chance"] = 1 / (len(self.validation_similarity) + 1)
        self.object_classifier = None
        if real.object_px and len(real.seabed) >= MIN_ORR_SEABED_CHIPS:
            self.object_classifier = ObjectPresenceClassifier.fit(real.train, real.seabed[::2], real.object_px)
            # Both rates are measured on chips that were held out from fitting.
            self.reference_metrics["orr_real"] = self.object_classifier.compute_positive_rate(real.validation)
            self.reference_metrics["orr_seabed"] = self.object_classifier.compute_positive_rate(real.seabed[1::2])

    def compute_metrics(self, samples: np.ndarray) -> dict[str, float]:
        """Compute all metrics and their real references, by MLflow name.

        Args:
            samples: uint8 images of the same shape as the real ones, stacked along axis 0.
        """
        similarity = find_nearest_neighbors(samples, self.real.train)[0]
        metrics = self._compute_fidelity_metrics(samples) | compute_noise_metrics(samples) | self.reference_metrics
        metrics["nearest"] = float(similarity.mean())
        metrics["copied"] = float((similarity > self.validation_similarity.max()).mean())
        if self.object_classifier:
            metrics["orr"] = self.object_classifier.compute_positive_rate(samples)
        return metrics

    def find_closest_pairs(self, samples: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples that are most similar to a training image, and those training images.

        Args:
            samples: uint8 images of the same shape as the real ones, stacked along axis 0.
            count: Maximum number of pairs.
        """
        similarity, neighbor_indices = find_nearest_neighbors(samples, self.real.train)
        sample_indices = np.argsort(-similarity)[:count]
        return samples[sample_indices], self.real.train[neighbor_indices[sample_indices]]

    def _compute_fidelity_metrics(self, samples: np.ndarray) -> dict[str, float]:
        if min(len(samples), len(self.real_features) // 2) < MIN_COMPARED_IMAGES:
            return {}
        features, logits = self.network(samples)
        metrics = compare_features(features, self.real_features)
        if logits.shape[1]:
            count = min(len(logits), len(self.real_logits))  # equal counts, because IS is bounded by the image count
            metrics["is"] = compute_inception_score(logits[:count])
            metrics["is_real"] = compute_inception_score(self.real_logits[:count])
        return {f"{self.network.name}/{name}": value for name, value in metrics.items()}


@dataclass(frozen=True)
class ObjectPresenceClassifier:
    """Classifies whether a chip shows a highlight followed by a shadow. Automates ORR, which the paper counts by eye.

    Attributes:
        object_px: Typical object size in pixels.
        quarter_turns: Accepted shadow directions, as the `np.rot90` counts that make the shadow point right.
        threshold: Minimum highlight-shadow response of a positive chip.
    """

    object_px: float
    quarter_turns: tuple[int, ...]
    threshold: float

    @classmethod
    def fit(cls, object_chips: np.ndarray, seabed_chips: np.ndarray, object_px: float) -> ObjectPresenceClassifier:
        """Choose the shadow directions and the threshold that maximize Youden's index.

        Args:
            object_chips: Positive examples, of shape (N, H, W).
            seabed_chips: Negative examples, of shape (M, H, W).
            object_px: Typical object size in pixels.
        """
        object_responses = _compute_responses(object_chips, object_px)
        seabed_responses = _compute_responses(seabed_chips, object_px)
        candidates = []
        for quarter_turns in ((0,), (1,), (2,), (3,), (0, 2), (1, 3)):
            positives = np.sort(object_responses[:, quarter_turns].max(1))
            negatives = np.sort(seabed_responses[:, quarter_turns].max(1))
            true_negative_rates = np.searchsorted(negatives, positives) / len(negatives)
            false_negative_rates = np.searchsorted(positives, positives) / len(positives)
            youden_indices = true_negative_rates - false_negative_rates
            objective = youden_indices.max() - BIDIRECTIONAL_SHADOW_PENALTY * (len(quarter_turns) - 1)
            candidates.append((objective, cls(object_px, quarter_turns, float(positives[youden_indices.argmax()]))))
        return max(candidates, key=lambda candidate: candidate[0])[1]

    def compute_positive_rate(self, images: np.ndarray) -> float:
        """Return the fraction of images that are classified as showing an object.

        Args:
            images: uint8 chips, of shape (N, H, W).
        """
        responses = _compute_responses(images, self.object_px)[:, self.quarter_turns].max(1)
        return float((responses >= self.threshold).mean())


def find_nearest_neighbors(images: np.ndarray, training_images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each image's most correlated training image, over all flips and small shifts, to detect memorization.

    Args:
        images: Square uint8 images, of shape (N, H, W) or (N, H, W, 3).
        training_images: Images of the same size to search.

    Returns:
        The correlation coefficients and the indices into `training_images`, each of shape (N,).
    """
    filtered = _apply_high_pass(images)
    max_shift = round(MAX_NEIGHBOR_SHIFT_FRACTION * filtered.shape[2])
    crops = filtered[..., max_shift:-max_shift, max_shift:-max_shift]
    flipped_crops = torch.stack([crops, crops.flip(2), crops.flip(3), crops.flip(2, 3)], 1)
    queries = _normalize_rows(flipped_crops.flatten(2))
    nearest = torch.stack(
        [
            (queries @ _normalize_rows(unfold(image[None], crops.shape[2:])[0].T).T).amax((1, 2))
            for image in _apply_high_pass(training_images)  # unfolded one at a time, to bound memory
        ]
    ).max(0)
    return nearest.values.cpu().numpy(), nearest.indices.cpu().numpy()


def compute_noise_metrics(images: np.ndarray) -> dict[str, float]:
    """Compute the mean noise, SNR and brightness of the paper's Table II.

    Noise is the standard deviation of all pixels of an image, so it includes contrast. SNR is Eq. 7:
    10 log10(mean / standard deviation).

    Args:
        images: uint8 images, stacked along axis 0.
    """
    pixels = images.reshape(len(images), -1)
    brightness, noise = pixels.mean(1), pixels.std(1)
    epsilon = 0.01  # in gray levels; keeps the SNR of a constant image finite
    snr_db = 10 * np.log10(brightness.clip(epsilon) / noise.clip(epsilon))
    return {"noise": float(noise.mean()), "snr_db": float(snr_db.mean()), "brightness": float(brightness.mean())}


def _apply_high_pass(images: np.ndarray) -> Tensor:
    """Remove low-frequency shading, which is common to all chips at the same range."""
    values = images_to_tensor(images).to("cuda" if torch.cuda.is_available() else "cpu")
    values = adaptive_avg_pool2d(values, min(values.shape[2], MAX_NEIGHBOR_IMAGE_PX))
    return values - gaussian_blur(values, [13, 13], [3.0, 3.0])


def _normalize_rows(rows: Tensor) -> Tensor:
    return normalize(rows - rows.mean(-1, keepdim=True), dim=-1, eps=1e-3)


def _compute_responses(images: np.ndarray, object_px: float) -> np.ndarray:
    """Return the highlight-shadow response of each image at each quarter turn, of shape (N, 4)."""
    amplitudes = np.sqrt(images.astype(np.float32))
    rotations = (np.rot90(amplitudes, quarter_turn, (1, 2)) for quarter_turn in range(4))
    return np.stack([_compute_rightward_response(rotated, object_px) for rotated in rotations], 1)


def _compute_rightward_response(amplitudes: np.ndarray, object_px: float) -> np.ndarray:
    """Return each image's strongest combination of a highlight and a shadow up to `object_px` to its right."""
    residual = amplitudes - np.median(amplitudes, axis=1, keepdims=True)  # removes range-dependent gain
    highlight = _compute_normalized_contrast(residual, (0.07 * object_px, 0.05 * object_px))
    shadow = _compute_normalized_contrast(-residual, (0.07 * object_px, 0.14 * object_px))
    window_px = 2 * round(object_px / 2) + 1
    max_shadow = ndimage.maximum_filter(shadow, (1, 3, window_px), origin=(0, 0, -(window_px // 2)), mode="constant")
    return np.sqrt(highlight * max_shadow).max(axis=(1, 2))


def _compute_normalized_contrast(residual: np.ndarray, sigmas_px: tuple[float, float]) -> np.ndarray:
    """Return positive contrast in units of the chip's median absolute deviation, so strong noise does not respond."""
    smoothed = ndimage.gaussian_filter(residual, (0, *sigmas_px))
    smoothed -= np.median(smoothed, axis=(1, 2), keepdims=True)
    return smoothed.clip(min=0) / (np.median(np.abs(smoothed), axis=(1, 2), keepdims=True) + 0.01)
