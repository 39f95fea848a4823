"""Comparison of the detectors of one arm: metrics with confidence intervals, verdicts and error breakdowns."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from syn2real.metrics.detection import DetectionMetrics, MatchResults
from syn2real.metrics.intervals import Interval, compute_interval, get_verdict, sample_bootstrap_weights


@dataclass(frozen=True)
class Trial:
    """The test results of one detector.

    Attributes:
        metrics: Aggregate metrics and curves.
        matches: Per-object and per-prediction outcomes.
        step_count: Number of training steps, including those of an earlier stage.
    """

    metrics: DetectionMetrics
    matches: MatchResults
    step_count: int


class Comparison:
    """Paired bootstrap comparison of mixes.

    Args:
        trials: Results by mix and then by seed. All must be evaluated on the same scenes.
    """

    def __init__(self, trials: dict[str, dict[int, Trial]]) -> None:
        self.trials = trials
        self.first_trial = next(iter(next(iter(trials.values())).values()))
        self.group_count = len(set(self.first_trial.matches.groups))
        # All mixes use the same resamples, which makes their differences paired.
        weights = sample_bootstrap_weights(self.first_trial.matches.groups)
        self._resampled_metrics = {
            (mix, seed): trial.matches.compute_metrics(weights)
            for mix, trials_by_seed in trials.items()
            for seed, trial in trials_by_seed.items()
        }

    def compute_metric(self, mix: str, metric_name: str) -> Interval | None:
        """Return a metric's mean over seeds with its interval, or None if no trial has it.

        Args:
            mix: Mix name.
            metric_name: A key of `MatchResults.compute_metrics`.
        """
        values = [self._resampled_metrics[mix, seed][metric_name] for seed in self._get_seeds(mix, metric_name)]
        return compute_interval(values) if values else None

    def compute_gain(
        self, mix: str, baseline: str, metric_name: str, baseline_arm: Comparison | None = None
    ) -> tuple[Interval, str] | None:
        """Return the paired difference over the common seeds and its verdict, or None if there is no common seed.

        Args:
            mix: Name of the evaluated mix.
            baseline: Name of the mix to subtract.
            metric_name: A key of `MatchResults.compute_metrics`.
            baseline_arm: The comparison that holds `baseline`, if not this one. It must have the same test scenes.
        """
        other = baseline_arm or self
        differences = [
            self._resampled_metrics[mix, seed][metric_name] - other._resampled_metrics[baseline, seed][metric_name]
            for seed in self._get_seeds(mix, metric_name)
            if seed in other._get_seeds(baseline, metric_name)
        ]
        if not differences:
            return None
        gain = compute_interval(differences)
        return gain, get_verdict(gain, len(differences), self.group_count)

    def get_step_count(self, mix: str) -> int:
        """Return the maximum number of training steps over seeds.

        Args:
            mix: Mix name.
        """
        return max(trial.step_count for trial in self.trials[mix].values())

    def get_classes(self) -> list[str]:
        """Return the sorted class names that occur in any confusion matrix."""
        return sorted({label for mix in self.trials for pair in self.compute_confusion(mix) for label in pair if label})

    def compute_mean_curves(self, field_name: str) -> dict[str, list[float]]:
        """Return each mix's curve, averaged over seeds.

        Args:
            field_name: The `DetectionMetrics` field, "pd" or "precision_by_iou".
        """
        return {
            mix: np.mean([getattr(trial.metrics, field_name) for trial in trials_by_seed.values()], axis=0).tolist()
            for mix, trials_by_seed in self.trials.items()
        }

    def compute_confusion(self, mix: str) -> dict[tuple[str | None, str | None], float]:
        """Return the mean count per seed of each (true label, predicted label) pair.

        The true label is None for a false alarm, and the predicted label is None for a miss.

        Args:
            mix: Mix name.
        """
        counts = Counter[tuple[str | None, str | None]]()
        for trial in self.trials[mix].values():
            counts.update((target["label"], target["found_as"]) for target in trial.matches.objects)
            counts.update((None, label) for label in trial.matches.false_alarms)
        return {pair: count / len(self.trials[mix]) for pair, count in counts.items()}

    def compute_pd_by_tercile(self, attribute: str) -> list[dict[str, Any]]:
        """Compute Pd in each tercile of the test objects.

        Args:
            attribute: "size_px" or "range_share". Objects for which it is None are excluded.

        Returns:
            For each non-empty tercile, its "low" and "high" values, its "object_count", and "pd" by mix.
        """
        values = np.array([target[attribute] for target in self.first_trial.matches.objects], float)  # None -> NaN
        if np.isnan(values).all():
            return []
        terciles, bins = np.searchsorted(np.nanpercentile(values, [100 / 3, 200 / 3]), values), []
        for tercile in range(3):
            if (is_in_bin := (terciles == tercile) & ~np.isnan(values)).any():
                pd = {mix: float(self._get_detection_matrix(mix)[:, is_in_bin].mean()) for mix in self.trials}
                bounds = {"low": values[is_in_bin].min(), "high": values[is_in_bin].max()}
                bins.append(bounds | {"object_count": int(is_in_bin.sum()), "pd": pd})
        return bins

    def _get_seeds(self, mix: str, metric_name: str) -> list[int]:
        return [seed for seed in self.trials.get(mix, {}) if metric_name in self._resampled_metrics[mix, seed]]

    def _get_detection_matrix(self, mix: str) -> np.ndarray:
        """Return whether each object was detected, of shape (seeds, objects)."""
        trials = self.trials[mix].values()
        return np.array([[target["found_as"] is not None for target in trial.matches.objects] for trial in trials])
