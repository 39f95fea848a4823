"""Datasets whose example N depends only on the seed and N, and samplers that never repeat an N."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from torch.utils.data import Dataset, DistributedSampler

SampleFactory = Callable[[np.random.Generator], Any]


class RandomSampleDataset(Dataset):
    """Randomly drawn examples. Every non-negative index is valid.

    Args:
        factory: Creates an example from a random generator.
        seed: Together with an index, this determines the example.
        epoch_size: Number of examples that count as one epoch.
    """

    def __init__(self, factory: SampleFactory, seed: int, epoch_size: int) -> None:
        self.factory, self.seed, self.epoch_size = factory, seed, epoch_size

    def __len__(self) -> int:
        return self.epoch_size

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        return self.factory(np.random.default_rng([self.seed, index]))


class ShuffledDataset(Dataset):
    """One example from each factory per epoch, in a new order each epoch. Every non-negative index is valid.

    Args:
        factories: Each creates an example from a random generator.
        seed: Together with an index, this determines the example.
    """

    def __init__(self, factories: list[SampleFactory], seed: int) -> None:
        self.factories, self.seed = factories, seed

    def __len__(self) -> int:
        return len(self.factories)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        epoch, position = divmod(index, len(self))
        factory = self.factories[_get_permutation(len(self), self.seed, epoch)[position]]
        return factory(np.random.default_rng([self.seed, index]))


class EpochSampler(DistributedSampler):
    """Consecutive indices that continue from one epoch to the next, so that each epoch has new examples.

    It is a DistributedSampler so that Lightning does not wrap it in one.

    Args:
        epoch_size: Examples per epoch on all ranks together. It is rounded up to a multiple of `world_size`.
        rank: This process's rank.
        world_size: Number of ranks.
    """

    def __init__(self, epoch_size: int, rank: int, world_size: int) -> None:
        self.rank, self.num_replicas, self.epoch = rank, world_size, 0
        self.num_samples = math.ceil(epoch_size / world_size)
        self.total_size = self.num_samples * world_size

    def __iter__(self) -> Iterator[int]:
        start = self.epoch * self.total_size
        return iter(range(start + self.rank, start + self.total_size, self.num_replicas))


class StepSampler:
    """The indices for a range of optimiser steps. A step has the same examples for any number of ranks.

    It has no length, because Lightning would count a resumed run's earlier batches against one.

    Args:
        steps: The steps that remain.
        batch_size: Examples per step on all ranks together.
        rank: This process's rank.
        world_size: Number of ranks.
    """

    def __init__(self, steps: range, batch_size: int, rank: int, world_size: int) -> None:
        # One extra batch, so that Lightning never reaches the end of an epoch.
        self.indices = range(steps.start * batch_size + rank, (steps.stop + 1) * batch_size, world_size)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)


@lru_cache(4)
def _get_permutation(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, count]).permutation(count)
