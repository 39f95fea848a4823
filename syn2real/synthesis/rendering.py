"""Objects rendered from acoustic geometry: a height map's echo and shadow in slant range, with its exact mask."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from cachetools import LRUCache, cached

from syn2real.config import DatasetSettings
from syn2real.sonar.geometry import PIXEL_M, compute_echo_intensity
from syn2real.structures.boxes import get_box_size
from syn2real.synthesis.sources import CutoutSource, Sprite
from syn2real.synthesis.targets import Target, hash_targets
from syn2real.transforms.augmentation import sample_noise
from syn2real.transforms.preprocessing import PreprocessingConfig

SUPERSAMPLING = 2
SPRITE_COUNT = 3000  # rendered once each, on first use
MIN_RANGE_FRACTION = 0.1
ALTITUDE_FRACTIONS = (0.08, 0.24)  # of the range: how high side-scan sonars are flown
GRAZING_SINES = (0.09, 0.85)
MAX_SHADOW_PX = 70
PADDING_PX = 5
RELATIVE_SIZE = 0.9  # of rendered to labelled objects: small ones are the harder to learn
MEASURED_CONTRAST_FRACTION = 0.5  # the rest use the wide prior, since the next survey's contrast may differ


@dataclass(frozen=True)
class Appearance:
    """What rendered objects copy from labelled ones. The defaults suit a survey with no labels.

    Attributes:
        box_margins_px: How far a box extends beyond its object's mask: left, top, right and bottom.
        contrasts: For each labelled object, its peak echo and its shadow's attenuation.
    """

    box_margins_px: tuple[float, ...] = (2.8, 2.5, 2.8, 2.5)
    contrasts: tuple[tuple[float, float], ...] = ()

    @classmethod
    def from_cutouts(cls, cutouts: CutoutSource, max_count: int = 300) -> Appearance:
        """Measure labelled objects.

        Args:
            cutouts: The real training objects.
            max_count: At most this many are measured, evenly spaced.
        """
        margins, contrasts = [], []
        for index in range(0, len(cutouts), 1 + len(cutouts) // max_count):
            sprite = cutouts[index]
            x, y, width, height = cv2.boundingRect(sprite.layers[..., 2].astype(np.uint8))
            margins.append(np.subtract((x, y, x + width, y + height), sprite.box) * (1, 1, -1, -1))
            attenuation, echo, _ = cv2.GaussianBlur(sprite.layers, (0, 0), 0.7).max((0, 1)).tolist()
            contrasts.append((echo, attenuation))
        return cls(tuple(np.median(margins, axis=0).clip(min=0).tolist()), tuple(contrasts))


class RenderedSource:
    """Targets at random sizes, poses and burials, and at the grazing angle of the range where they will lie.

    Args:
        targets: What to render.
        pixel_m: Size of a pixel at working scale.
        appearance: Box margins and contrasts.
        seed: Together with an index, this determines a sprite.
    """

    def __init__(self, targets: tuple[Target, ...], pixel_m: float, appearance: Appearance, seed: int) -> None:
        self.targets, self.pixel_m, self.appearance, self.seed = targets, pixel_m, appearance, seed
        self._sprites: dict[int, Sprite] = {}

    def sample(self, rng: np.random.Generator, range_fraction: float | None) -> Sprite:
        """Return a random object.

        Args:
            rng: The random generator.
            range_fraction: From 0 at the nadir to 1 at the edge, if known.
        """
        position = rng.random() if range_fraction is None else range_fraction + rng.uniform(-0.08, 0.08)
        index = int(SPRITE_COUNT * (1 - abs(1 - abs(position))) * 0.9999) % SPRITE_COUNT  # reflected at both ends
        if index not in self._sprites:
            self._sprites[index] = self.render(np.random.default_rng([self.seed, index]), index / SPRITE_COUNT)
        return self._sprites[index]

    def render(self, rng: np.random.Generator, range_fraction: float) -> Sprite:
        """Render a new object.

        Args:
            rng: The random generator.
            range_fraction: From 0 at the nadir to 1 at the edge.
        """
        weights = np.array([target.weight for target in self.targets])
        target = self.targets[rng.choice(len(weights), p=weights / weights.sum())]
        # The geometry does not depend on scale, so the body is enlarged until the simulator's grid supersamples it.
        body = target.sample_height_map(rng, SUPERSAMPLING * PIXEL_M / self.pixel_m, 2.5 * PIXEL_M)
        body *= 1 + rng.uniform(0, 0.12) * sample_noise(body.shape, 2.5, rng).clip(-3, 3)
        sine = np.clip(
            _sample_log_uniform(rng, *ALTITUDE_FRACTIONS) / max(range_fraction, MIN_RANGE_FRACTION), *GRAZING_SINES
        )
        shadow, echo = compute_shadow_and_echo(body, float(sine))
        # Pings are often further apart than samples, which a waterfall shows as flattened objects.
        scales = 1 / SUPERSAMPLING, _sample_log_uniform(rng, 0.55, 1.15) / SUPERSAMPLING
        shadow, echo = (
            cv2.resize(layer, None, fx=scales[0], fy=scales[1], interpolation=cv2.INTER_AREA)
            for layer in (shadow, echo)
        )
        # Specular peaks span orders of magnitude, which displays compress.
        echo = (echo / max(echo.max(), 1e-9)) ** rng.uniform(0.4, 0.9)
        mask = (shadow >= min(0.5, shadow.max())) | (echo > 0.3)
        peak_echo, attenuation = self._sample_contrast(rng)
        echo *= peak_echo * np.exp(rng.uniform(0, 0.45) * sample_noise(echo.shape, 3, rng))
        # Multipath and noise fill in the far end of a shadow.
        shadow = shadow * attenuation * (1 - max(0, rng.uniform(-0.3, 0.6)) * np.linspace(0, 1, shadow.shape[1]))
        blurred = cv2.GaussianBlur(
            np.dstack([shadow, echo]), (0, 0), sigmaX=rng.uniform(0.3, 0.8), sigmaY=rng.uniform(0.3, 0.8)
        )
        x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
        left, top, right, bottom = np.multiply(self.appearance.box_margins_px, rng.uniform(0.7, 1.3, 4)).tolist()
        box = x - left, y - top, x + width + right, y + height + bottom
        length_px = max(cv2.minAreaRect(np.argwhere(body > 0).astype(np.float32))[1]) + 1
        layers = np.dstack([blurred, mask]).astype(np.float32)
        return Sprite(layers, box, target.name, has_speckle=False, length_px=length_px / SUPERSAMPLING)

    def measure_object_px(self, count: int = 48) -> float:
        """Return the median size of the rendered boxes, as the square root of their area.

        Args:
            count: Number of objects to measure.
        """
        sprites = (self.render(np.random.default_rng(index), (index + 0.5) / count) for index in range(count))
        return float(np.median([math.prod(get_box_size(sprite.box)) for sprite in sprites]) ** 0.5)

    def _sample_contrast(self, rng: np.random.Generator) -> tuple[float, float]:
        contrasts = self.appearance.contrasts
        if contrasts and rng.random() < MEASURED_CONTRAST_FRACTION:
            peak_echo, attenuation = contrasts[rng.integers(len(contrasts))]
            return max(0.8, 1.5 * peak_echo) * rng.uniform(0.8, 1.25), max(0.4, attenuation)
        return _sample_log_uniform(rng, 1, 8), 1 - _sample_log_uniform(rng, 0.04, 0.6)


def compute_shadow_and_echo(body_m: np.ndarray, grazing_sine: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the fraction of the seabed's echo that a body removes, and its own echo, in a padded slant-range window.

    Args:
        body_m: The body's height map on the simulator's grid, one ping per row.
        grazing_sine: Sine of the angle between the ray and the seabed at the body.
    """
    padding, height_m = PADDING_PX * SUPERSAMPLING, float(body_m.max())
    shadow_m = min(height_m * math.sqrt(1 / grazing_sine**2 - 1), MAX_SHADOW_PX * SUPERSAMPLING * PIXEL_M)
    grazing_sine = max(grazing_sine, height_m / math.hypot(height_m, shadow_m))
    # At 8 heights or more, perspective lengthens the shadow by at most a seventh.
    altitude_m = max(8 * height_m, 2 * padding * PIXEL_M)
    slant_m = altitude_m / grazing_sine
    start = round(math.sqrt(slant_m**2 - altitude_m**2) / PIXEL_M)
    stop = math.ceil(math.hypot((start + body_m.shape[1]) * PIXEL_M * 8 / 7, altitude_m) / PIXEL_M) + padding
    heights = np.pad(body_m, ((padding, padding), (start, stop - start - body_m.shape[1])))
    altitudes, is_body = np.full(len(heights), altitude_m), heights > 0
    seabed, echo = (compute_echo_intensity(heights, reflectivity, altitudes) for reflectivity in (~is_body, is_body))
    flat_seabed = seabed[:1]
    shadow = ((flat_seabed - seabed) / np.maximum(flat_seabed, 1e-3)).clip(0, 1) * (flat_seabed > 0.5)
    columns = np.flatnonzero((shadow > 0.05).any(0) | (echo > 1e-3 * echo.max()).any(0))
    window = slice(max(0, columns[0] - padding), columns[-1] + padding)
    return shadow[:, window].astype(np.float32), echo[:, window].astype(np.float32)


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


# It renders 144 objects, and a job needs it for each of its samplers.
@cached(LRUCache(16), lambda targets, *arguments: (hash_targets(targets), *arguments))
def fit_pixel_m(targets: tuple[Target, ...], appearance: Appearance, object_px: float) -> float:
    """Return the pixel size at which the targets' median box is about as large as a detector's objects.

    Args:
        targets: What is rendered.
        appearance: Its box margins count towards the size.
        object_px: The median size of the detector's objects, as the square root of a box's area.
    """
    pixel_m = PIXEL_M
    for _ in range(3):  # margins do not scale, so the size is not proportional
        pixel_m *= RenderedSource(targets, pixel_m, appearance, 0).measure_object_px() / (RELATIVE_SIZE * object_px)
    return round(pixel_m, 4)


def fit_unlabelled_scale(targets: tuple[Target, ...], settings: DatasetSettings) -> tuple[PreprocessingConfig, float]:
    """Return the preprocessing of a detector that has no labels to fit it to, and its working pixel's size in metres.

    Args:
        targets: What is rendered.
        settings: `metres_per_px` gives the scale of plain images. Without it, a waterfall is `swath_m` wide.
    """
    pixel_m = fit_pixel_m(targets, Appearance(), settings.object_px)
    if settings.metres_per_px:
        return PreprocessingConfig(settings.metres_per_px / pixel_m, True), pixel_m
    return PreprocessingConfig(1.0, True, settings.swath_m / pixel_m), pixel_m
