"""The score threshold for one survey, from a budget of contacts per area."""

import math
from collections.abc import Iterable

from syn2real.structures.boxes import Size
from syn2real.transforms.preprocessing import PreprocessingConfig

MIN_THRESHOLD = 0.1  # so that a clean survey does not fill its budget with noise
MAX_THRESHOLD = 0.5  # so that a survey with many objects loses none of the confident ones


def estimate_area_m2(
    preprocessing: PreprocessingConfig, size: Size, is_waterfall: bool, scale: float | None, pixel_m: float
) -> float:
    """Return an image's area at its likeliest scale, for the budget.

    Args:
        preprocessing: The detector's scaling.
        size: The image's width and height.
        is_waterfall: Whether it is a two-sided waterfall.
        scale: Its resize factor, if that is known.
        pixel_m: The known or assumed size of a pixel at working scale.
    """
    return math.prod(preprocessing.get_training_views(size, is_waterfall, scale)[0].scaled_size) * pixel_m**2


def choose_threshold(scores: Iterable[float], area_m2: float, contacts_per_km2: float) -> float:
    """Return the lowest score that keeps a survey's contacts within a budget, between 0.1 and 0.5.

    It depends only on the totals, and so not on how the seabed is divided into files.

    Args:
        scores: Those of all the survey's detections from MIN_THRESHOLD.
        area_m2: The area surveyed.
        contacts_per_km2: The budget.
    """
    over_budget = sorted(scores, reverse=True)[round(contacts_per_km2 * area_m2 / 1e6) :]
    # Just above the first contact too many, which also excludes any that tie with it.
    return min(MAX_THRESHOLD, max(MIN_THRESHOLD, over_budget[0] + 1e-6)) if over_budget else MIN_THRESHOLD
