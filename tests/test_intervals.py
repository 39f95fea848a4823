from dataclasses import replace

import numpy as np
import pytest
from helpers import create_instance, create_scenes
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from syn2real.metrics.detection import evaluate_detections, evaluate_with_matches
from syn2real.metrics.intervals import compute_interval, get_verdict, sample_bootstrap_weights
from syn2real.studies.comparison import Comparison, Trial


@settings(max_examples=30)
@given(st.integers(0, 999), st.lists(st.integers(0, 3), min_size=4, max_size=4))
def test_scene_weights_are_equivalent_to_repeated_scenes(seed, weights):
    rng, weights = np.random.default_rng(seed), [1, *weights]
    targets = create_scenes(
        *[[create_instance(30 * i, 9, label="ab"[rng.integers(2)]) for i in range(3)] for _ in weights]
    )
    predictions = create_scenes(
        *[
            [
                create_instance(30 * i + rng.integers(3), 9, rng.random(), "ab"[rng.integers(2)])
                for i in range(rng.integers(5))
            ]
            for _ in weights
        ]
    )
    weighted = evaluate_with_matches(targets, predictions, 0.4)[1].compute_metrics(np.array([weights]))

    def repeat_scenes(scenes):
        return [scene for scene, weight in zip(scenes, weights, strict=True) for _ in range(weight)]

    repeated = evaluate_detections(repeat_scenes(targets), repeat_scenes(predictions), 0.4)
    expected = {name: repeated.metrics[name] for name in weighted}
    assert {"mask_ap", "pooled_ap50", "aupc"} <= expected.keys()
    assert {name: value[0] for name, value in weighted.items()} == pytest.approx(expected)


def test_interval_over_seeds_equals_student_t_interval():
    values = [0.2, 0.5, 0.35]
    interval, expected = compute_interval(values), stats.ttest_1samp(values, 0).confidence_interval()
    assert (interval.low, interval.high) == pytest.approx(expected, abs=0.005)
    assert compute_interval([0.2]).low is None


def test_bootstrap_resamples_scenes_by_group():
    weights = sample_bootstrap_weights([7, 7, 3, 9])
    assert (weights[0] == 1).all()
    assert (weights[:, 0] == weights[:, 1]).all()
    assert (weights[:, 1:].sum(1) == 3).all()


@pytest.mark.parametrize(("true_gain", "verdict_rate_bounds"), [(0, (0, 0.05)), (0.6, (0.9, 1))])
def test_verdict_has_low_false_positive_rate_and_high_power(true_gain, verdict_rate_bounds):
    rng, weights = np.random.default_rng(0), sample_bootstrap_weights(list(range(16)))
    verdicts = []
    for _ in range(200):
        gains = true_gain + rng.normal(0, 0.1, (3, 1)) + rng.normal(0, 0.3, (1, 16))
        verdicts.append(get_verdict(compute_interval(gains @ weights.T / 16), 3, 16))
    assert (
        verdict_rate_bounds[0] <= np.mean([verdict != "cannot tell" for verdict in verdicts]) <= verdict_rate_bounds[1]
    )


def test_comparison_gives_paired_verdicts_and_error_breakdowns():
    large_instance = replace(create_instance(100, label="b"), box=(100, 0, 140, 40))
    targets = [
        replace(scene, group=index, range_fraction=index / 10)
        for index, scene in enumerate(create_scenes(*[[create_instance(0), large_instance]] * 6))
    ]

    def create_trials(*contacts, seed_count=3):
        return dict.fromkeys(
            range(seed_count), Trial(*evaluate_with_matches(targets, create_scenes(*[contacts] * 6), 0.5), 1)
        )

    poor_contacts = create_instance(0, 0, 0.9, "b"), create_instance(40, 70, 0.8), create_instance(100, 0, 0.1)
    comparison = Comparison(
        {
            "poor": create_trials(*poor_contacts),
            "good": create_trials(create_instance(0), large_instance),
            "few": create_trials(create_instance(0), seed_count=2),
        }
    )
    pairs = ("good", "poor"), ("poor", "good"), ("good", "good"), ("few", "poor")
    verdicts = [comparison.compute_gain(*pair, "mask_ap")[1] for pair in pairs]
    assert verdicts == ["helped", "hurt", "cannot tell", "cannot tell"]
    assert comparison.compute_confusion("poor") == {("a", "b"): 6, ("b", None): 6, (None, "a"): 6}
    assert [tercile["pd"]["good"] for tercile in comparison.compute_pd_by_tercile("range_share")] == [1, 1, 1]
    assert [
        (tercile["object_count"], tercile["pd"]["poor"]) for tercile in comparison.compute_pd_by_tercile("size_px")
    ] == [(6, 1), (6, 0)]
