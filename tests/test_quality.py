import io
import math
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.inception import InceptionScore
from torchmetrics.image.kid import KernelInceptionDistance

from syn2real.datamodules.images import ImageArrays
from syn2real.datasets.storage import open_dataset
from syn2real.errors import InputError
from syn2real.metrics.features import (
    TIMM_MODELS,
    FeatureNetwork,
    compare_features,
    compute_fid,
    compute_inception_score,
    compute_kid,
    compute_kid_rbf,
)
from syn2real.metrics.generative import GeneratorEvaluator, compute_noise_metrics, find_nearest_neighbors


class IdentityEncoder(torch.nn.Module):
    """Makes torchmetrics accept precomputed features instead of images."""

    num_features = 12

    def forward(self, features):
        return features


def sample_features(count, seed, shift=0.0, feature_count=12):
    return torch.randn(count, feature_count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) + shift


@settings(max_examples=25)
@given(st.integers(3, 40), st.integers(0, 99), st.floats(0, 2))
def test_fid_and_kid_equal_torchmetrics_with_fewer_or_more_images_than_features(count, seed, shift):
    real, fake = sample_features(count, seed), 1.5 * sample_features(count, seed + 100, shift)
    references = (
        FrechetInceptionDistance(IdentityEncoder()),
        KernelInceptionDistance(IdentityEncoder(), subsets=1, subset_size=count),
    )
    for reference in references:
        reference.update(real, real=True)
        reference.update(fake, real=False)
    assert compute_fid(fake, real) == pytest.approx(references[0].compute().item(), rel=1e-4)
    assert compute_kid(fake, real) == pytest.approx(references[1].compute()[0].item(), rel=1e-4, abs=1e-6)


def test_inception_score_equals_torchmetrics():
    logits, reference = 3 * sample_features(50, 0), InceptionScore(IdentityEncoder(), splits=1)
    reference.update(logits)
    assert 2 < compute_inception_score(logits) == pytest.approx(reference.compute()[0].item())


def test_kid_rbf_matches_hand_computed_value():
    # Four of the six distances are 2, so sigma is 2. The kernel is 1 within each set, and exp(-1/2) between them.
    assert compute_kid_rbf(torch.zeros(2, 1), torch.full((2, 1), 2.0)) == pytest.approx(2 - 2 * math.exp(-0.5))


def test_fid_of_perfect_generator_equals_floor_regardless_of_sample_count():
    real = sample_features(60, 0, feature_count=100)
    metrics = compare_features(sample_features(500, 1, feature_count=100), real)
    assert metrics["compared"] == 30
    assert metrics["fid"] == pytest.approx(metrics["fid_floor"], rel=0.05)
    assert compare_features(sample_features(500, 1, 1, 100), real)["fid"] > metrics["fid_floor"] + 80


def test_noise_metrics_match_hand_computed_values():
    image = np.tile(np.array([90, 110], np.uint8), (4, 2))
    assert compute_noise_metrics(image[None]) == pytest.approx({"noise": 10, "snr_db": 10, "brightness": 100})
    assert np.isfinite(list(compute_noise_metrics(np.zeros((1, 4, 4), np.uint8)).values())).all()


@settings(max_examples=20)
@given(st.integers(-4, 4), st.integers(-4, 4), st.sampled_from([(), (0,), (1,), (0, 1)]))
def test_nearest_neighbor_search_is_invariant_to_flips_and_shifts(shift_x, shift_y, flip_axes):
    train, unrelated = np.random.default_rng(0).integers(0, 200, (2, 5, 32, 32), np.uint8)
    copy = np.flip(np.roll(train[3], (shift_y, shift_x), (0, 1)), flip_axes) + 30
    similarity, indices = find_nearest_neighbors(np.stack([copy, unrelated[0]]), train)
    assert (similarity[0] > 0.97, indices[0], similarity[1] < 0.3) == (True, 3, True)


@pytest.fixture(scope="module")
def real_images(chips):
    return ImageArrays.from_scenes(open_dataset(chips), 64, 20)


def test_orr_accepts_objects_and_rejects_seabed_noise_and_reversed_shadows(real_images):
    evaluator = GeneratorEvaluator(real_images, FeatureNetwork("pixels"))
    noise = np.random.default_rng(0).normal(70, 40, real_images.validation.shape).clip(0, 255).astype(np.uint8)
    assert evaluator.reference_metrics["orr_real"] > 0.75
    assert evaluator.reference_metrics["orr_seabed"] < 0.25
    assert evaluator.compute_metrics(noise)["orr"] == 0
    assert (
        evaluator.compute_metrics(real_images.validation[:, :, ::-1])["orr"]
        < evaluator.reference_metrics["orr_real"] - 0.3
    )


def test_evaluator_detects_memorized_training_images(real_images):
    evaluator = GeneratorEvaluator(real_images, FeatureNetwork("pixels"))
    assert (
        evaluator.compute_metrics(real_images.train[:, ::-1])["copied"],
        evaluator.compute_metrics(real_images.validation)["copied"],
    ) == (1, 0)


@pytest.mark.parametrize(("name", "feature_count", "class_count"), [("timm_inception", 2048, 1000), ("dinov2", 384, 0)])
def test_timm_network_loads_from_file_and_matches_timm_output(name, feature_count, class_count):
    model_name, options, size_px = TIMM_MODELS[name]
    torch.manual_seed(0)
    reference = timm.create_model(model_name, **options).eval()
    for buffer_name, values in reference.named_buffers():
        if "running" in buffer_name:  # with default statistics, omitting batch norm would go undetected
            values += 0.2 * torch.rand(values.shape)
    torch.save(reference.state_dict(), "weights.pth")
    images = np.random.default_rng(0).integers(0, 256, (1, size_px, size_px, 3), np.uint8)
    features, logits = FeatureNetwork(name, "weights.pth")(images)
    mean, std = (np.float32(reference.pretrained_cfg[key]) for key in ("mean", "std"))
    expected = reference(torch.tensor((np.float32(images) / 255 - mean) / std).permute(0, 3, 1, 2))
    assert (features.shape, logits.shape) == ((1, feature_count), (1, class_count))
    assert ((logits if class_count else features) - expected).norm() < 0.02 * expected.norm()


def test_canonical_inception_loads_from_file(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        torch.save({}, empty_weights := io.BytesIO())
        reference = FeatureExtractorInceptionV3("any", ["2048"], io.BytesIO(empty_weights.getvalue()))
    torch.save(reference.state_dict(), "weights.pth")
    images = np.random.default_rng(0).integers(0, 256, (1, 64, 64), np.uint8)
    features, logits = FeatureNetwork("inception", "weights.pth")(images)
    expected = reference(torch.tensor(images)[:, None].expand(-1, 3, -1, -1))[0]
    assert logits.shape == (1, 1008)
    assert (features - expected).norm() < 0.02 * expected.norm()


def test_weights_file_cannot_execute_code():
    class Marker:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"x": Marker()}, "weights.pth")
    with pytest.raises(InputError, match=r"weights\.pth: cannot load it as inception"):
        FeatureNetwork("inception", "weights.pth")
    assert not Path("ran").exists()
