"""LightningModules: three generators, a Mask R-CNN, and the base classes for custom models."""

from syn2real.models.base import BaseModule, UnconditionalGenerator
from syn2real.models.dcgan import DCGAN
from syn2real.models.detector import Detector
from syn2real.models.diffusion import UnconditionalDiffusion
from syn2real.models.inpainting import InpaintingDiffusion
from syn2real.models.mask_rcnn import MaskRCNN

__all__ = [
    "DCGAN",
    "BaseModule",
    "Detector",
    "InpaintingDiffusion",
    "MaskRCNN",
    "UnconditionalDiffusion",
    "UnconditionalGenerator",
]
