"""The threshold that `predict` chooses on a survey."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import read_csv_rows
from scipy import ndimage
from stub_detector import StubShadowDetector

import syn2real
from syn2real.commands import predict
from syn2real.datasets.images import write_png
from syn2real.structures.scenes import Instance
from syn2real.training.checkpoints import Checkpoint, CheckpointMetadata

# In the order of the objects along the track, so that the best contacts are all in the first file.
SCORES = [0.9, 0.6, 0.45, 0.4, 0.35, 0.3, 0.25, 0.2, 0.15, 0.12, 0.08, 0.06]
BACKGROUND_LEVEL = 5


class StubBrightnessDetector(StubShadowDetector):
    """Detects each bright region, with its gray level divided by 200 as the score."""

    single_pass = True

    def predict_tile(self, tile, min_score, with_masks):
        detections = [
            Instance((x.start, y.start, x.stop, y.stop), "mine", score=float(tile[y, x].max()) / 200)
            for y, x in ndimage.find_objects(ndimage.label(tile > BACKGROUND_LEVEL)[0])
        ]
        return [detection for detection in detections if detection.score >= min_score]


def use_stub_checkpoint(monkeypatch, fixed_threshold=None):
    """Its threshold is `fixed_threshold`, as `detector.threshold` sets it, or else 0.7 as if chosen on validation."""
    settings = {"dataset.waterfall": False, "detector.threshold": fixed_threshold}
    metadata = CheckpointMetadata("detector", settings, "", [], ["mine"], {}, 0, {}, run_id="run", object_px=20)
    metadata = replace(metadata, metres_per_px=0.1, threshold=fixed_threshold or 0.7)
    monkeypatch.setattr(predict, "load_checkpoint", lambda *_: Checkpoint("stub", {}, metadata))
    monkeypatch.setattr(predict, "load_module", lambda _: StubBrightnessDetector())


def predict_scores(file_count=1, **options):
    """Predict on 5,000 m² of seabed that is divided into `file_count` files, and return the contacts' scores."""
    # Constant pixels would not count as surveyed area.
    seabed = np.random.default_rng(0).integers(1, BACKGROUND_LEVEL + 1, (1250, 400), np.uint8)
    for index, score in enumerate(SCORES):
        seabed[100 * index + 20 : 100 * index + 32, 100:120] = round(200 * score)
    for index, pixels in enumerate(np.split(seabed, file_count)):
        write_png(Path(f"survey/{index}.png"), pixels)
    rows = read_csv_rows(syn2real.predict("survey", "stub", "out", contacts_only=True, **options))
    return sorted((float(row["score"]) for row in rows), reverse=True)


@pytest.mark.parametrize("file_count", [1, 5])
@pytest.mark.parametrize(
    ("contacts_per_km2", "contact_count"),
    [(None, 6), (800, 4), (1600, 8), (1, 2), (1e6, 10)],
    ids=["default", "lower", "higher", "scores from 0.5 are kept", "scores under 0.1 are dropped"],
)
def test_default_threshold_follows_budget_for_any_file_count(monkeypatch, file_count, contacts_per_km2, contact_count):
    use_stub_checkpoint(monkeypatch)
    assert predict_scores(file_count, contacts_per_km2=contacts_per_km2) == pytest.approx(SCORES[:contact_count])


@pytest.mark.parametrize(
    ("fixed_threshold", "options", "contact_count"),
    [(0.8, {}, 1), (0.07, {}, 11), (0.8, {"contacts_per_km2": 800}, 4), (0.8, {"min_score": 0.42}, 3)],
)
def test_detector_threshold_overrides_default_budget_but_not_options(
    monkeypatch, fixed_threshold, options, contact_count
):
    use_stub_checkpoint(monkeypatch, fixed_threshold)
    assert predict_scores(**options) == pytest.approx(SCORES[:contact_count])


def test_budget_cannot_be_combined_with_min_score(run_expecting_error):
    arguments = ["predict", "survey", "--model", "stub", "--out", "out", "--min_score", 0.2, "--contacts_per_km2", 800]
    assert "cannot be combined with --min_score" in run_expecting_error(*arguments)
