"""FID, KID and IS of one set of real chips against another, with the same Inception network."""

from collections.abc import Callable

import numpy as np
import timm
import torch
from harness import DEVICE, BenchmarkContext, Result, count_flops, measure_median_seconds
from torchmetrics.image import FrechetInceptionDistance, InceptionScore, KernelInceptionDistance

from syn2real.datamodules.images import ImageArrays
from syn2real.metrics.features import TIMM_MODELS, FeatureNetwork, compute_fid, compute_inception_score, compute_kid
from syn2real.transforms.tensors import images_to_tensor

FEATURES_INDEX, LOGITS_INDEX = 0, 1

Metrics = tuple[float, float, float]  # FID, KID and IS


def measure_syn2real(context: BenchmarkContext) -> Result:
    def compute_metrics(network: FeatureNetwork, samples: np.ndarray, real: np.ndarray) -> Metrics:
        (sample_features, logits), (real_features, _) = network(samples), network(real)
        features = sample_features.double(), real_features.double()
        return compute_fid(*features), compute_kid(*features), compute_inception_score(logits)

    return _measure_metrics(context, FeatureNetwork("timm_inception"), compute_metrics, pass_count=2)


class _OutputSelector(torch.nn.Module):
    """Presents one of a FeatureNetwork's outputs as a torchmetrics feature extractor."""

    def __init__(self, network: FeatureNetwork, output_index: int) -> None:
        super().__init__()
        self.network, self.output_index, self.num_features = network, output_index, 2048

    @torch.no_grad()
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.network._forward(images)[self.output_index]


def measure_baseline(context: BenchmarkContext) -> Result:
    def compute_metrics(network: FeatureNetwork, samples: np.ndarray, real: np.ndarray) -> Metrics:
        extractor = _OutputSelector(network, FEATURES_INDEX)
        fid = FrechetInceptionDistance(extractor).to(DEVICE)
        kid = KernelInceptionDistance(extractor, subsets=1, subset_size=len(samples)).to(DEVICE)
        inception_score = InceptionScore(_OutputSelector(network, LOGITS_INDEX), splits=1).to(DEVICE)
        for images, is_real in ((samples, False), (real, True)):
            for batch in images_to_tensor(images).to(DEVICE).split(16):
                fid.update(batch, is_real)
                kid.update(batch, is_real)
                if not is_real:
                    inception_score.update(batch)
        return float(fid.compute()), float(kid.compute()[0]), float(inception_score.compute()[0])

    unfused_network = FeatureNetwork("timm_inception")
    unfused_network.network = timm.create_model(TIMM_MODELS["timm_inception"][0], True).eval().to(DEVICE)
    return _measure_metrics(context, unfused_network, compute_metrics, pass_count=5)


def _measure_metrics(
    context: BenchmarkContext, network: FeatureNetwork, compute_metrics: Callable[..., Metrics], pass_count: int
) -> Result:
    """Time `compute_metrics`, which passes a set of images through the network `pass_count` times in total."""
    chips = ImageArrays.from_scenes(context.load_dataset(), 64, 20).train
    set_size, results = len(chips) // 2, list[Metrics]()
    flop_count = count_flops(lambda: network(chips[:16])) / 16 * set_size * pass_count
    seconds = measure_median_seconds(
        lambda: results.append(compute_metrics(network, chips[:set_size], chips[-set_size:])),
        repeat_count=1,
        warmup_count=int(DEVICE.type == "cuda"),
    )
    fid, kid, inception_score = results[-1]
    details = f"{set_size} images per set: FID {fid:.2f}, KID {kid:.5f}, IS {inception_score:.3f}"
    return Result(seconds, details, flop_count)
