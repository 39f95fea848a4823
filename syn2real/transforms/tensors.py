"""Conversion between uint8 image arrays and the tensors that the generators use."""

import numpy as np
import torch


def images_to_tensor(images: np.ndarray) -> torch.Tensor:
    """Return a float32 tensor of shape (N, C, H, W), with values from -1 to 1.

    Args:
        images: uint8 array of shape (N, H, W) or (N, H, W, C).
    """
    return torch.from_numpy(images.reshape(*images.shape[:3], -1).astype(np.float32)).permute(0, 3, 1, 2) / 127.5 - 1


def tensor_to_images(values: torch.Tensor) -> np.ndarray:
    """Return a uint8 array of shape (N, H, W, C), or (N, H, W) if there is one channel.

    Args:
        values: Tensor of shape (N, C, H, W) on any device, clamped to the range -1 to 1.
    """
    return ((values.clamp(-1, 1) + 1) * 127.5).round().byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
