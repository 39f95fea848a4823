"""Finds the offsets and flips that align overlapping textures, by locality-sensitive hashing of their rows.

A texture is uint64 [TEXTURE_ROWS, 2, 2] with one bit per cell, indexed [row, SIGN or VALID, port or starboard].
Each side's 64 bits run outward from the center of the frame, so swapping the sides mirrors a texture.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

TEXTURE_ROWS, TEXTURE_COLUMNS = 256, 128
SIGN, VALID = 0, 1  # bit plane indices
MIN_OVERLAP_ROWS = 16
MIN_VALID_CELLS_PER_ROW = 32
HASH_TABLE_COUNT = 16
KEY_BITS_PER_SIDE = 12
BUCKET_RADIUS = 2  # a row is paired only with its neighbors in a bucket, so N duplicates give O(N) pairs, not O(N^2)
PREFILTERS = ((2, 0.25), (8, 0.3))  # (sampled rows, minimum agreement): cheap tests that reject chance collisions
BATCH_ROWS = 1 << 15


class Alignment(NamedTuple):
    """An overlap between two textures.

    Attributes:
        first: The index of one texture.
        second: The index of the other.
        is_mirrored: Port and starboard are swapped.
        is_reversed: The row order is reversed.
        offset: Row r of `first` matches row `offset + r` of `second`, or row `offset - r` if `is_reversed`.
        agreement: The correlation of the signs: 1 if they are equal, 0 if unrelated.
        cell_count: The number of overlapping cells that are valid in both textures.
    """

    first: int
    second: int
    is_mirrored: bool
    is_reversed: bool
    offset: int
    agreement: float
    cell_count: int


def pack_bits(cells: np.ndarray) -> np.ndarray:
    """Pack one bit plane of a texture into uint64 [rows, 2].

    Args:
        cells: Bool [rows, TEXTURE_COLUMNS].
    """
    port, starboard = np.hsplit(cells, 2)
    return np.packbits(np.hstack([port[:, ::-1], starboard]), axis=1, bitorder="little").view("<u8")


def find_alignments(textures: np.ndarray, min_agreement: float) -> Iterator[Alignment]:
    """Hash every row, then verify the alignment implied by each collision. This avoids comparing all pairs.

    Args:
        textures: uint64 [N, TEXTURE_ROWS, 2, 2].
        min_agreement: Only alignments whose `agreement` exceeds this are yielded.
    """
    rows = textures.reshape(-1, 2, 2)
    valid_counts = np.bitwise_count(rows[:, VALID]).sum(axis=1)
    row_indices = np.flatnonzero(valid_counts >= MIN_VALID_CELLS_PER_ROW).astype(np.uint32)
    # Each candidate is encoded as a flat index into this shape, for deduplication.
    index_shape = (len(textures), len(textures), 2, 2, 3 * TEXTURE_ROWS)
    flat_indices = [np.empty(0, np.int64)]
    for key_mask in _generate_key_masks():
        for candidates in _find_collisions(rows, row_indices, key_mask):
            for sample_count, threshold in PREFILTERS:
                scores, cell_counts = _score_candidates(rows, candidates, sample_count)
                candidates = candidates.compress(scores >= threshold * cell_counts, axis=1)
            candidates[-1] += TEXTURE_ROWS
            flat_indices.append(np.unique(np.ravel_multi_index(tuple(candidates), index_shape)))
        flat_indices = [np.unique(np.concatenate(flat_indices))]
    candidates = np.array(np.unravel_index(flat_indices[0], index_shape))
    candidates[-1] -= TEXTURE_ROWS
    scores, cell_counts = _score_candidates(rows, candidates, TEXTURE_ROWS)
    for index in np.flatnonzero(scores > min_agreement * cell_counts):
        first, second, is_mirrored, is_reversed, offset = candidates[:, index].tolist()
        agreement = scores[index] / cell_counts[index]
        yield Alignment(first, second, bool(is_mirrored), bool(is_reversed), offset, agreement, cell_counts[index])


def _generate_key_masks() -> Iterator[np.uint64]:
    """Yield each hash table's key columns, one from each band because adjacent cells are correlated."""
    rng = np.random.RandomState(0)  # its stream is stable across NumPy versions
    bands = np.array_split(np.arange(TEXTURE_COLUMNS // 2), KEY_BITS_PER_SIDE)
    for _ in range(HASH_TABLE_COUNT):
        yield np.uint64(sum(1 << int(rng.choice(band)) for band in bands))


def _find_collisions(rows: np.ndarray, row_indices: np.ndarray, key_mask: np.uint64) -> Iterator[np.ndarray]:
    """Yield batches of candidates from pairs of rows whose masked sides are equal, in either order."""
    # Bits 32-63 are the hash, 1-31 the row index and 0 the side order, since sort is much faster than argsort.
    entries = np.empty(len(row_indices), np.uint64)
    for batch in _iterate_batches(len(row_indices), BATCH_ROWS):
        port, starboard = (rows.take(row_indices[batch], axis=0)[:, SIGN] & key_mask).T
        key = _mix_bits(_mix_bits(np.minimum(port, starboard)) ^ np.maximum(port, starboard))
        entries[batch] = key >> 32 << 32 | row_indices[batch] << 1 | (port > starboard)
    entries.sort()
    for distance in range(1, BUCKET_RADIUS + 1):
        collisions = np.flatnonzero(entries[distance:] ^ entries[:-distance] < 1 << 32)
        for batch in _iterate_batches(len(collisions), BATCH_ROWS):
            first = entries[collisions[batch]].astype(np.int32)
            second = entries[collisions[batch] + distance].astype(np.int32)
            yield _build_candidates(first >> 1, second >> 1, (first ^ second) & 1)


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    return (bits ^ bits >> 31) * np.uint64(0x9E3779B97F4A7C15)


def _iterate_batches(length: int, batch_size: int) -> Iterator[slice]:
    return (slice(start, start + batch_size) for start in range(0, length, batch_size))


def _build_candidates(first_indices: np.ndarray, second_indices: np.ndarray, is_mirrored: np.ndarray) -> np.ndarray:
    """Return [5, N]: the first five `Alignment` fields. A row pair does not determine row order, so both are tried."""
    first, first_row = np.divmod(first_indices, TEXTURE_ROWS)
    second, second_row = np.divmod(second_indices, TEXTURE_ROWS)
    forward = np.array([first, second, is_mirrored, np.zeros_like(first_row), second_row - first_row])
    backward = np.array([first, second, is_mirrored, np.ones_like(first_row), second_row + first_row])
    candidates = np.hstack([forward, backward])
    _, overlap_lengths = _compute_overlaps(candidates)
    return candidates.compress((candidates[0] != candidates[1]) & (overlap_lengths >= MIN_OVERLAP_ROWS), axis=1)


def _compute_overlaps(candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each overlap's start row in the first texture, and its length in rows."""
    is_reversed, offset = candidates[3:]
    shift = np.where(is_reversed, offset - (TEXTURE_ROWS - 1), -offset)
    return np.maximum(shift, 0), TEXTURE_ROWS - np.abs(shift)


def _score_candidates(rows: np.ndarray, candidates: np.ndarray, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return equal minus unequal signs, and the cells compared, over up to `sample_count` evenly spaced rows."""
    mismatch_counts, cell_counts = np.zeros((2, candidates.shape[1]), np.int32)
    sample_indices = np.arange(sample_count, dtype=np.int32)[:, None]
    for batch in _iterate_batches(len(cell_counts), BATCH_ROWS // sample_count):
        first, second, is_mirrored, is_reversed, offset = candidates[:, batch]
        start, length = _compute_overlaps(candidates[:, batch])
        row_count = np.minimum(length, sample_count)
        row_index = start + (2 * (sample_indices % row_count) + 1) * length // (2 * row_count)
        first_rows = rows.take(first * TEXTURE_ROWS + row_index, axis=0)
        second_rows = rows.take(second * TEXTURE_ROWS + offset + row_index * (1 - 2 * is_reversed), axis=0)
        for side in (0, 1):
            signs, valid_mask = (
                np.where(is_mirrored, second_rows[..., plane, 1 - side], second_rows[..., plane, side])
                for plane in (SIGN, VALID)
            )
            valid_mask &= first_rows[..., VALID, side] * (sample_indices < row_count)
            cell_counts[batch] += np.bitwise_count(valid_mask).sum(axis=0, dtype=np.int32)
            mismatches = (signs ^ first_rows[..., SIGN, side]) & valid_mask
            mismatch_counts[batch] += np.bitwise_count(mismatches).sum(axis=0, dtype=np.int32)
    return cell_counts - 2 * mismatch_counts, cell_counts
