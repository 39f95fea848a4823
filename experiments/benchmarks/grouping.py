"""Times and checks deduplication of generated frames: python experiments/benchmarks/grouping.py 2000"""

import argparse
import resource
import sys
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import count, islice

import cv2
import numpy as np

from syn2real.datasets.deduplication import compute_perceptual_hash, group_images

SIDE_PX, COPY_SIDE_PX = 256, 160
OVERLAPS = (0.1, 0.2, 0.5)


def generate_waterfall(rng: np.random.Generator, height: int) -> np.ndarray:
    """Return smooth relief with speckle. Every strip has the same gain profile and nadir."""
    coarse = rng.standard_normal((height // 8, SIDE_PX // 8), np.float32)
    relief = 1 + 0.2 * cv2.resize(coarse, (SIDE_PX, height), interpolation=cv2.INTER_CUBIC)
    speckle = 1 + 0.25 * rng.standard_normal((height, SIDE_PX), np.float32)
    range_fraction = np.abs(np.linspace(-1, 1, SIDE_PX, dtype=np.float32))
    gain = np.where(range_fraction < 0.1, 2, 140 - 100 * range_fraction)
    return (relief * speckle * gain).clip(0, 255).astype(np.uint8)


def generate_frames(rng: np.random.Generator) -> Iterator[tuple[np.ndarray, tuple[int, int], int]]:
    """Yield (image, scene ID, strip ID) indefinitely, with random flips. Half the scenes have a JPEG duplicate."""
    for strip in count():
        stride_px, frame_count = int(SIDE_PX * (1 - rng.choice(OVERLAPS))), int(rng.integers(1, 9))
        seabed = generate_waterfall(rng, SIDE_PX + stride_px * (frame_count - 1))
        for frame_index in range(frame_count):
            images = [seabed[frame_index * stride_px :][:SIDE_PX]]
            if rng.random() < 0.5:
                small = cv2.resize(images[0], (COPY_SIDE_PX, COPY_SIDE_PX), interpolation=cv2.INTER_AREA)
                jpeg = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 75])[1]
                images.append(np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE)))
            for image in images:
                yield image[:: rng.choice([1, -1]), :: rng.choice([1, -1])], (strip, frame_index), strip


def count_pairs(labels: Iterable[Hashable]) -> int:
    return sum(size * (size - 1) // 2 for size in Counter(labels).values())


def main(frame_count: int, seed: int) -> None:
    cv2.setNumThreads(1)
    rng = np.random.default_rng(seed)
    frames, hashing_s = [], 0.0
    for image, scene_id, strip_id in islice(generate_frames(rng), frame_count):
        start_time = time.process_time()
        frames.append((compute_perceptual_hash(image), scene_id, strip_id))
        hashing_s += time.process_time() - start_time
    hashes, scene_ids, strip_ids = zip(*(frames[index] for index in rng.permutation(frame_count)), strict=True)
    start_time = time.process_time()
    grouping = group_images(hashes)
    grouping_s = time.process_time() - start_time
    print(f"{frame_count} frames, CPU time: hashing {hashing_s:.1f} s, grouping {grouping_s:.1f} s")
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"peak memory of the process: {peak_bytes / 1e6:.0f} MB")
    for name, predicted_ids, true_ids in (("scene", grouping.scene, scene_ids), ("strip", grouping.strip, strip_ids)):
        correct_count = count_pairs(zip(predicted_ids, true_ids, strict=True))
        false_count = count_pairs(predicted_ids) - correct_count
        print(f"{name}: {correct_count} of {count_pairs(true_ids)} true pairs found, {false_count} false pairs")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frame_count", type=int)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
