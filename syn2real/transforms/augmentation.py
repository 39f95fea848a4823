"""Photometric augmentation for training, and fixed augmented or noisy image sets for the paper's mixes."""

import math
from collections.abc import Iterator
from dataclasses import replace

import albumentations
import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from syn2real.structures.boxes import Affine, Box, expand_box, get_box_area, get_image_size, intersect_boxes
from syn2real.transforms.crops import Crop, crop_instances

_GAMMA_AND_BLUR = albumentations.Compose(
    [
        albumentations.RandomGamma(gamma_limit=(75, 140), p=0.8),
        albumentations.GaussianBlur(blur_limit=(3, 3), sigma_limit=(0.3, 0.8), p=0.2),
    ]
)
MAX_CROP_ZOOM = 1.2


def apply_photometric_augmentation(chip: np.ndarray, object_boxes: list[Box], rng: np.random.Generator) -> np.ndarray:
    """Simulate the appearance of another survey, without moving any pixel. Returns float32 from 0 to 1.

    Args:
        chip: uint8 array of shape (height, width).
        object_boxes: Boxes in the chip's pixels that added dark patches must not overlap.
        rng: Source of randomness.
    """
    # Without reseeding, albumentations repeats the same random stream in every worker.
    _GAMMA_AND_BLUR.set_random_seed(int(rng.integers(2**31)))
    image = _GAMMA_AND_BLUR(image=chip.astype(np.float32) / 255)["image"]
    brightness = chip.mean() / 255 * rng.uniform(0.7, 1.3)
    if rng.random() < 0.5:
        for _ in range(rng.integers(1, 4)):
            image = image * sample_dark_patch(chip.shape, object_boxes, rng)
    if rng.random() < 0.08:
        image = image + image.mean() * sample_surface_return(chip.shape, rng)
    # Speckle, then rough-seabed texture. Stronger noise masks faint objects and increases false alarms.
    for grain_px, max_sigma, probability in ((1, 0.2, 0.5), (rng.uniform(1.5, 4), 0.15, 0.3)):
        if rng.random() < probability:
            image = image * np.exp(rng.uniform(0, max_sigma) * sample_noise(chip.shape, grain_px, rng))
    return (image * brightness / max(image.mean(), 1e-6)).clip(0, 1).astype(np.float32)


def generate_augmented_crops(crops: list[Crop], count: int, rng: np.random.Generator) -> Iterator[Crop]:
    """Yield each crop unchanged, then repeat them with random zoom, shift and brightness. No noise is added.

    Alternate repetitions are flipped along the track, starting with the first.

    Args:
        crops: Source crops, visited in one random order.
        count: Total number of crops to yield.
        rng: Source of randomness.
    """
    order = rng.permutation(len(crops))
    for sample_index in range(count):
        repetition, index = divmod(sample_index, len(crops))
        crop = crops[order[index]]
        yield _augment_crop(crop, repetition % 2 == 1, rng) if repetition else crop


def add_gaussian_noise(image: np.ndarray, sigma: float, rng: np.random.Generator) -> np.ndarray:
    """Return a uint8 copy of an image with additive Gaussian noise, clipped to 0-255.

    Args:
        image: uint8 array.
        sigma: Standard deviation of the noise, in gray levels.
        rng: Source of randomness.
    """
    return np.rint(image + sigma * rng.standard_normal(image.shape)).clip(0, 255).astype(np.uint8)


def find_noise_sigma(images: list[np.ndarray], target_std: float) -> float:
    """Return the `add_gaussian_noise` sigma that raises the images' mean standard deviation to a target.

    Args:
        images: uint8 arrays.
        target_std: In gray levels. If the images already reach it, the result is 0.
    """
    low, high = 0.0, 255.0
    # Bisection, since clipping removes much of the noise added to dark images.
    for _ in range(16):
        sigma, rng = (low + high) / 2, np.random.default_rng(0)
        is_below_target = np.mean([add_gaussian_noise(image, sigma, rng).std() for image in images]) < target_std
        low, high = (sigma, high) if is_below_target else (low, sigma)
    return low if np.mean([image.std() for image in images]) < target_std else 0.0


def sample_noise(shape: tuple[int, ...], grain_px: float, rng: np.random.Generator) -> np.ndarray:
    coarse = rng.standard_normal([max(1, int(side / grain_px)) for side in shape], np.float32)
    return cv2.resize(coarse, shape[::-1])


def sample_dark_patch(shape: tuple[int, ...], object_boxes: list[Box], rng: np.random.Generator) -> np.ndarray | float:
    """A gain map for a pit or soft sediment: as dark as a shadow, but without a highlight."""
    (y, x), half_width = rng.random(2) * shape, np.exp(rng.uniform(np.log(2.5), np.log(16)))
    half_height = max(1.2, half_width * rng.uniform(0.2, 0.9))
    box = expand_box((x - half_width, y - half_height, x + half_width, y + half_height), 4)
    if any(get_box_area(intersect_boxes(box, object_box)) for object_box in object_boxes):
        return 1.0
    rows, columns = np.ogrid[: shape[0], : shape[1]]
    distance = np.hypot((columns - x) / half_width, (rows - y + rng.normal(0, 0.2) * (columns - x)) / half_height)
    noisy_distance = distance + rng.uniform(0.05, 0.3) * sample_noise(shape, rng.uniform(2, 5), rng)
    coverage = (0.5 + (1 - noisy_distance) * rng.uniform(1, 4)).clip(0, 1)
    return 1 - rng.uniform(0.6, 0.97) * coverage


def sample_surface_return(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """The sea-surface echo: thin, irregular bright lines along the track, without shadows."""
    height, width = shape
    lines, column = np.zeros(shape), rng.uniform(0, width)
    for _ in range(rng.integers(1, 4)):
        offsets, strength = gaussian_filter1d(rng.standard_normal((2, height)), rng.uniform(1, 4))
        track = column + rng.uniform(0.5, 3) * offsets / offsets.std()
        across = (np.arange(width) - track[:, None]) / rng.uniform(0.5, 1.2)
        lines += np.exp(0.5 * (strength / strength.std())[:, None] - across**2 / 2)
    return rng.uniform(0.3, 1.5) * lines


def _augment_crop(crop: Crop, flip: bool, rng: np.random.Generator) -> Crop:
    size = get_image_size(crop.pixels)
    zoom = math.exp(rng.uniform(0, math.log(MAX_CROP_ZOOM)))
    # Limit the shift by the zoom, so that the output stays within the chip.
    x, y = np.array(size) / 2 * (1 + rng.uniform(-1, 1, 2) * (1 - 1 / zoom))
    affine = Affine.from_center((x, y), size, zoom, -zoom if flip else zoom)
    pixels = (affine.warp_image(crop.pixels, size) / 255) ** rng.uniform(0.85, 1.18) * rng.uniform(0.8, 1.25)
    instances = crop_instances(affine, size, crop.instances)
    return replace(crop, pixels=np.rint(255 * pixels.clip(0, 1)).astype(np.uint8), instances=instances)
