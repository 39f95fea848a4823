"""A rule-based detector and a seabed image, for tests of what surrounds the network."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from syn2real.commands.predict import SurveyPredictor
from syn2real.structures.scenes import Instance
from syn2real.survey.reader import SurveyReader
from syn2real.survey.sightings import merge_sightings
from syn2real.transforms.preprocessing import PreprocessingConfig


class StubShadowDetector:
    """A rule-based `Predictor` that detects each dark region with a highlight on its left."""

    classes = ("mine",)
    preprocessing = PreprocessingConfig(1.0, True)
    chip_px = 80
    uses_range = False
    single_pass = False

    def predict_tile(self, tile, min_score, with_masks):
        relative = ndimage.gaussian_filter(tile.astype(float), 1.2) / max(1, np.median(tile))
        boxes = [
            (max(0, x.start - 9), max(0, y.start - 1), x.stop, y.stop + 1)
            for y, x in ndimage.find_objects(ndimage.label(relative < 0.5)[0])
            if 5 < y.stop - y.start < 40 and x.stop - x.start > 5
        ]
        return [
            Instance(box, "mine", score=0.9)
            for box in boxes
            if relative[box[1] : box[3], box[0] : box[0] + 9].max() > 1.5
        ]


def predict_files(*paths, pixel_m=0.1, crs=None):
    """Return the merged contacts of the files, and the predictor."""
    predictor = SurveyPredictor(StubShadowDetector(), SurveyReader(20, pixel_m, crs=crs), 0.3, None, False)
    for path in paths:
        predictor.predict_file(Path(path), str(path))
    return merge_sightings(predictor.contacts), predictor


def create_seabed(shape=(200, 200), objects=((100, 90),), seed=0):
    """Return uint8 speckle around 70, with a saturated highlight at each (x, y) and a black shadow to its right."""
    image = np.random.default_rng(seed).gamma(10, 7.2, shape).clip(1, 254).astype(np.uint8)
    for x, y in objects:
        image[y : y + 12, x : x + 6], image[y : y + 12, x + 6 : x + 26] = 255, 0
    return image
