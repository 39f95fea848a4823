"""Synthetic samples from a generator or by copy-paste. Sample N depends only on the seed and N."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from syn2real.config import SamplerName
from syn2real.models.inpainting import InpaintingDiffusion
from syn2real.models.loading import Generator
from syn2real.structures.boxes import RangeSpan
from syn2real.structures.scenes import Instance, SceneCollection
from syn2real.synthesis.placement import Placement, sample_placement
from syn2real.transforms.patches import PatchSampler, fit_patch_size
from syn2real.transforms.preprocessing import SceneSampler


@dataclass(frozen=True)
class SyntheticSample:
    """One synthetic image.

    Attributes:
        pixels: uint8, of shape (H, W) or (H, W, 3).
        instances: Its labels, with the synthetic object first. Empty for an unconditional generator.
        background: File digest of the real scene that supplied its seabed.
        range_span: The ranges at its left and right edges, if known.
    """

    pixels: np.ndarray
    instances: list[Instance] = field(default_factory=list)
    background: str | None = None
    range_span: RangeSpan | None = None


class SampleGenerator:
    """Generates the samples with given indices.

    Args:
        model: Any generator.
        dataset: Real data. An inpainting model takes object shapes and seabed from its training split.
        seed: Together with an index, this determines the sample.
        sampler: For a diffusion model.
        ddim_steps: For the DDIM sampler.
        site: Backgrounds that an inpainting model uses instead of the training split's seabed.
    """

    def __init__(
        self,
        model: Generator,
        dataset: SceneCollection,
        seed: int,
        sampler: SamplerName,
        ddim_steps: int,
        site: SceneCollection | None = None,
    ) -> None:
        self.model, self.seed, self.sampler, self.ddim_steps = model, seed, sampler, ddim_steps
        self.batch_size = 256 if model.device.type == "cuda" else 32
        if isinstance(model, InpaintingDiffusion):
            self.scene_sampler = SceneSampler(dataset.get_split("train"), model.preprocessing)
            self.patch_sampler = PatchSampler(
                self.scene_sampler, model.patch_size, model.preprocessing.has_fixed_shadow_direction
            )
            self.site = self.scene_sampler.create_synthetic_sampler(site) if site else None

    def __call__(self, indices: range) -> list[SyntheticSample]:
        rngs = [np.random.default_rng([self.seed, index]) for index in indices]
        if not isinstance(self.model, InpaintingDiffusion):
            return list(map(SyntheticSample, self.model.sample(_sample_seeds(rngs), self.sampler, self.ddim_steps)))
        placements = [sample_placement(self.patch_sampler, rng, self.site) for rng in rngs]
        patches = [placement.patch for placement in placements]
        inpainted = self.model.inpaint(patches, _sample_seeds(rngs), self.sampler, self.ddim_steps)
        return [_composite(placement, pixels) for placement, pixels in zip(placements, inpainted, strict=True)]


def generate_copy_paste(
    scene_sampler: SceneSampler, site: SceneCollection | None, count: int, seed: int
) -> Iterator[SyntheticSample]:
    """Yield samples that are placed as for inpainting, but filled with the real objects' own pixels.

    Args:
        scene_sampler: The training scenes.
        site: Backgrounds to use instead of the training scenes' seabed.
        count: Number of samples.
        seed: Together with an index, this determines the sample.
    """
    width, height = fit_patch_size(scene_sampler)
    # No network limits the patch size, so it is doubled, and few objects are shrunk to fit.
    patch_sampler = PatchSampler(
        scene_sampler, (2 * width, 2 * height), scene_sampler.preprocessing.has_fixed_shadow_direction
    )
    backgrounds = scene_sampler.create_synthetic_sampler(site) if site else None
    for index in range(count):
        placement = sample_placement(patch_sampler, np.random.default_rng([seed, index]), backgrounds)
        yield _composite(placement, placement.get_copy_paste_pixels())


def _composite(placement: Placement, pixels: np.ndarray) -> SyntheticSample:
    scene = placement.background
    return SyntheticSample(*placement.blend(pixels), scene.background or scene.digest, placement.range_span)


def _sample_seeds(rngs: list[np.random.Generator]) -> list[int]:
    return [int(rng.integers(2**62)) for rng in rngs]
