"""95% confidence intervals that cover the variance of both the seeds and the test scenes, and verdicts from them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

BOOTSTRAP_SAMPLE_COUNT = 2000
MIN_VERDICT_SEEDS = 3
MIN_VERDICT_GROUPS = 5  # with fewer scene groups, the bootstrap underestimates the variance between scenes


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% confidence interval.

    Attributes:
        mean: Mean over seeds.
        low: Lower bound, or None if there is only one seed.
        high: Upper bound, or None if there is only one seed.
    """

    mean: float
    low: float | None = None
    high: float | None = None


def sample_bootstrap_weights(groups: list[int]) -> np.ndarray:
    """Draw scene multiplicities for a cluster bootstrap, with a fixed seed.

    Args:
        groups: Group id of each scene. The scenes of a group are resampled together.

    Returns:
        Weights of shape (1 + BOOTSTRAP_SAMPLE_COUNT, scenes). Row 0 is all ones: the observed sample.
    """
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    probabilities = np.full(len(unique_groups), 1 / len(unique_groups))
    group_weights = np.random.default_rng(0).multinomial(len(unique_groups), probabilities, BOOTSTRAP_SAMPLE_COUNT)
    return np.vstack([np.ones(len(groups)), group_weights[:, group_indices]])


def compute_interval(values_by_seed: ArrayLike) -> Interval:
    """Compute the mean over seeds and its 95% confidence interval.

    Args:
        values_by_seed: Shape (seeds,), or (seeds, resamples) with a column per row of `sample_bootstrap_weights`.
            For a paired comparison, pass the difference between two mixes.
    """
    values = np.asarray(values_by_seed, float)
    values = values.reshape(len(values), -1)
    observed = values[:, 0]
    if len(observed) < 2:
        return Interval(float(observed[0]))
    # Seed variance uses Student's t: bootstrapping three seeds would give less than half the correct width.
    quantiles = (np.arange(BOOTSTRAP_SAMPLE_COUNT) + 0.5) / BOOTSTRAP_SAMPLE_COUNT
    seed_errors = stats.t.ppf(quantiles, len(observed) - 1) * stats.sem(observed)
    resampled = values[:, 1:].mean(0) if values.shape[1] > 1 else observed.mean()
    low, high = np.percentile(resampled + seed_errors, [2.5, 97.5])
    return Interval(float(observed.mean()), float(low), float(high))


def get_verdict(gain: Interval, seed_count: int, group_count: int) -> str:
    """Return "helped" or "hurt" if the interval excludes zero and rests on enough data, otherwise "cannot tell".

    Args:
        gain: Paired difference between a mix and its baseline.
        seed_count: Number of seeds in the interval.
        group_count: Number of test scene groups in the interval.
    """
    if seed_count < MIN_VERDICT_SEEDS or group_count < MIN_VERDICT_GROUPS or gain.low is None or gain.high is None:
        return "cannot tell"
    return "helped" if gain.low > 0 else "hurt" if gain.high < 0 else "cannot tell"
