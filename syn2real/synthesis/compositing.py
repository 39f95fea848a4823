"""Compositing sprites into seabed and augmenting the result, on batches of tensors on the training device.

A detector learns any trace of compositing. So shadows keep the seabed's own texture, decoys carry the same traces
without being objects, and an object that the seabed would hide is left out.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

MIN_SIGNAL_TO_NOISE = 9.0  # of an object's whole signature, over the seabed's texture
MIN_ECHO_FRACTION = 0.4  # of that, for its highlight alone
MIN_SEABED_LEVEL = 0.3  # of the scene's median; darker is the water column or a shadow
DEVICE_AUGMENTATIONS = ("texture_probability", "blur_probability", "intensity_strength")


class ChipBatch(NamedTuple):
    """B chips of S x S pixels, each with slots for M objects, of which the last L are for sprites.

    Attributes:
        seabed: Real pixels over their scene's median, (B, S, S).
        median: That median, from 0 to 1, (B,).
        texture: Pixels of another seabed, whose fine texture may be multiplied in, (B, S, S).
        ranges: The range channel's one row, from 0 to 1, (B, S).
        sprites: Attenuation, echo and smoothing of each sprite, (B, L, 3, S, S). Zero in an unused slot.
        speckle: The exponent of the seabed's speckle in each sprite's echo, (B, L).
        boxes: (B, M, 4).
        labels: 0 for an empty slot or a decoy, -1 for an object of unknown class, else its class from 1, (B, M).
        masks: uint8, (B, M, S, S).
        ignored: True where an object is too truncated to be either a target or background, (B, S, S).
        max_background_score: Seabed that the detector scores above this is not trained as background, (B,).
        augmentation: The settings that DEVICE_AUGMENTATIONS names, (B, 3).
    """

    seabed: Tensor
    median: Tensor
    texture: Tensor
    ranges: Tensor
    sprites: Tensor
    speckle: Tensor
    boxes: Tensor
    labels: Tensor
    masks: Tensor
    ignored: Tensor
    max_background_score: Tensor
    augmentation: Tensor


@torch.no_grad()
def composite_batch(batch: ChipBatch, with_augmentation: bool, keeps_hidden: bool = False) -> tuple[Tensor, Tensor]:
    """Return the images (B, S, S) from 0 to 1, and the labels (B, M) with hidden objects removed.

    Args:
        batch: The chips and their sprites.
        with_augmentation: Whether to vary texture, focus, contrast, gain and noise, with torch's global generator.
        keeps_hidden: Whether to keep the objects that the seabed hides, as a measurement of Pd must.
    """
    with torch.autocast(batch.seabed.device.type, enabled=False):
        texture_probability, blur_probability, strength = batch.augmentation[..., None, None].unbind(1)
        images = _mix_texture(batch.seabed, batch.texture, texture_probability) if with_augmentation else batch.seabed
        sprite_count, labels = batch.sprites.shape[1], batch.labels.clone()
        if sprite_count:
            images, is_kept = _add_sprites(
                images, batch.sprites, batch.speckle, (labels[:, -sprite_count:] == 0) | keeps_hidden
            )
            labels[:, -sprite_count:] *= is_kept
        # Augmenting last treats real and synthetic objects alike.
        images = _augment(images, blur_probability, strength) if with_augmentation else images
        return (images * batch.median[:, None, None]).clamp(0, 1), labels


def blur_box(images: Tensor, size: int) -> Tensor:
    """Return the mean over a square window, which shrinks at the edges. Its cost does not depend on the window.

    Args:
        images: (..., H, W).
        size: The window's side, an odd number.
    """
    for _ in range(2):
        images = images.transpose(-1, -2)
        length = images.shape[-1]
        sums, positions = pad(images.cumsum(-1), (1, 0)), torch.arange(length, device=images.device)
        start, stop = (positions - size // 2).clamp(min=0), (positions + size // 2 + 1).clamp(max=length)
        images = (sums.index_select(-1, stop) - sums.index_select(-1, start)) / (stop - start)
    return images


def _add_sprites(
    seabed: Tensor, sprites: Tensor, speckle_exponents: Tensor, is_exempt: Tensor
) -> tuple[Tensor, Tensor]:
    """Sprites do not overlap, so each one's change to the seabed is computed alone, and the visible ones are summed."""
    seabed, (attenuation, echo, smoothing) = seabed[:, None], sprites.unbind(2)
    level, smooth = blur_box(seabed, 21), blur_box(seabed, 5)
    speckle = ((seabed + 0.03) / (smooth + 0.03)).clamp(0.2, 3)
    shadowed = torch.lerp(seabed.expand_as(echo), smooth.expand_as(echo), smoothing) * (1 - attenuation)
    composited = shadowed + echo * level * speckle ** speckle_exponents[..., None, None]

    # Amplitudes at half resolution, where speckle is nearly independent of brightness and of its neighbours.
    before, after = (avg_pool2d(values.clamp(min=0).sqrt(), 2) for values in (seabed, composited))
    change, texture = after - before, blur_box((before - blur_box(before, 9)).square(), 17)
    signal = change.square() / (texture + 1e-4)
    is_visible = signal.sum((2, 3)) > MIN_SIGNAL_TO_NOISE**2
    is_visible &= (signal * (change > 0)).sum((2, 3)) > (MIN_ECHO_FRACTION * MIN_SIGNAL_TO_NOISE) ** 2
    is_visible &= (echo * level).sum((2, 3)) > MIN_SEABED_LEVEL * echo.sum((2, 3))
    is_kept = is_visible | is_exempt
    return (seabed + ((composited - seabed) * is_kept[..., None, None]).sum(1, keepdim=True))[:, 0].clamp(
        min=0
    ), is_kept


def _mix_texture(images: Tensor, texture: Tensor, probability: Tensor) -> Tensor:
    relative = ((texture + 0.05) / blur_box(texture + 0.05, 33)).clamp(0.1, 4)
    return images * relative ** (_sample_uniform(images, 0.3, 0.9) * (_sample_uniform(images) < probability))


def _augment(images: Tensor, blur_probability: Tensor, strength: Tensor) -> Tensor:
    saturated = torch.minimum(images, _sample_log_uniform(images, 3.5, 12))  # displays saturate at different levels
    images = torch.where(strength > 0, saturated, images)
    blur = _sample_uniform(images, 0.3, 1) * (_sample_uniform(images) < blur_probability)
    images = torch.lerp(images, blur_box(images, 3), blur)
    gamma, gain = _sample_log_uniform(images, 0.7, 1.4) ** strength, _sample_log_uniform(images, 0.55, 1.6) ** strength
    sigma = strength * _sample_uniform(images, -0.2, 0.2).clamp(min=0)
    return (images.clamp(min=0) + 1e-4) ** gamma * gain * (sigma * torch.randn_like(images)).exp()


def _sample_uniform(images: Tensor, low: float = 0, high: float = 1) -> Tensor:
    """Return one value per image, of shape (B, 1, 1)."""
    return low + (high - low) * torch.rand(len(images), 1, 1, device=images.device)


def _sample_log_uniform(images: Tensor, low: float, high: float) -> Tensor:
    return _sample_uniform(images, math.log(low), math.log(high)).exp()
