"""Mixed precision, on hardware with native bfloat16. Elsewhere it would be emulated, and slower."""

from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import nn


def has_bfloat16(device: torch.device) -> bool:
    """Return whether a device computes in bfloat16 natively.

    Args:
        device: The CPU or a CUDA device.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def create_autocast(device: torch.device) -> torch.autocast:
    """Return a bfloat16 autocast context, which is disabled without native support.

    Args:
        device: The model's device.
    """
    is_enabled = has_bfloat16(device)
    return torch.autocast(device.type, torch.bfloat16 if is_enabled else None, is_enabled)


def cast_outputs_to_float32(*modules: nn.Module) -> None:
    """Make modules return float32 under autocast. In bfloat16, a coordinate of 600 px is rounded to 4 px.

    Args:
        modules: The layers whose outputs become coordinates or scores.
    """
    for module in modules:
        module.register_forward_hook(_cast_to_float32)


def _cast_to_float32(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    return apply_to_collection(outputs, torch.Tensor, torch.Tensor.float)
