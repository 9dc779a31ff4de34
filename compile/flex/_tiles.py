"""Covers the blocks that a BlockMask lists, and no others, with tiles of a bounded size."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

from torch_tenon import _device

# The scores in a tile. The CPU wants them in its caches, and other devices want few launches.
_SCORES_ON_HOST, _SCORES_ELSEWHERE = 1 << 19, 1 << 22
# A tile grows past these only if there are too few heads to fill it.
_QUERIES, _KEYS = 256, 1024
# Runs of fewer keys are copied together, and not multiplied one by one.
_SHORT_RUN = 256
_LEFT_OUT, _FULL, _PARTIAL = range(3)


@dataclasses.dataclass(frozen=True)
class Blocks:
    """What a BlockMask says about each row of blocks."""

    lists: Sequence[Tensor]
    """The counts and indices of the partial blocks, and then of the full ones, if it has those."""
    queries: int
    keys: int


@dataclasses.dataclass(frozen=True)
class Tile:
    keys: slice | Tensor
    in_full_block: Tensor
    """1 or 0 for each key. `mask_mod` has no say in a full block."""
    masked: bool


@dataclasses.dataclass(frozen=True)
class Strip:
    """Queries that attend to the same blocks."""

    queries: tuple[slice, slice, slice]
    """Their batches, heads and places."""
    key_heads: tuple[slice, slice]
    """The batches and heads of their keys. Several batches come with all their heads."""
    tiles: list[Tile]


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _pieces(start: int, stop: int, most: int) -> list[slice]:
    """Of nearly equal sizes, so that a last piece of size 1 seldom needs code of its own."""
    count = _ceil_div(stop - start, most)
    edges = [start + (stop - start) * piece // max(count, 1) for piece in range(count + 1)]
    return [slice(*pair) for pair in itertools.pairwise(edges)]


def _read(counts: Tensor, indices: Tensor, shape: Sequence[int]) -> NDArray[np.bool_]:
    """Which blocks are listed. `shape` counts the batches, heads, rows and columns of blocks."""
    if counts.shape != indices.shape[:-1] or indices.dim() > len(shape):
        raise ValueError(
            f"flex_attention: the block mask has counts of shape {tuple(counts.shape)} and indices "
            f"of shape {tuple(indices.shape)}. They must be (batch, heads, rows) and (batch, "
            "heads, rows, blocks)."
        )
    padded = (1,) * (len(shape) - indices.dim()) + tuple(indices.shape)
    batch, heads, rows, columns = shape
    if padded[2] < rows or any(1 != has < needs for has, needs in zip(padded, shape[:2])):  # noqa: B905
        raise ValueError(
            f"flex_attention: the block mask's batch, heads and rows of blocks are {padded[:3]}, "
            f"but the query needs {(batch, heads, rows)}. Only a size of 1 in the batch or the "
            "heads is broadcast."
        )
    count = counts.cpu().numpy().reshape(*padded[:3], 1)[:batch, :heads, :rows]
    index = indices.cpu().numpy().reshape(padded)[:batch, :heads, :rows]
    width = padded[3]
    if (wrong := count[(count < 0) | (count > width)]).size:
        raise ValueError(
            f"flex_attention: the block mask counts {wrong[0]} blocks in a row, but has indices "
            f"for {width}."
        )
    in_use = np.arange(width) < count
    used = index[in_use]
    # A mask that was cut to shorter keys may still list the blocks past their end.
    if (wrong := used[(used < 0) | (used >= max(columns, width))]).size:
        raise IndexError(
            f"flex_attention: the block mask lists block {wrong[0]}, but the keys have {columns}."
        )
    listed = np.zeros((*count.shape[:3], max(columns, width)), bool)
    listed[(*np.nonzero(in_use)[:3], used)] = True
    return listed[..., :columns]


def _states(blocks: Blocks, shape: Sequence[int]) -> NDArray[np.uint8]:
    """Of each block. Batches or heads that are all alike are given once."""
    partial, *full = (
        _read(counts, indices, shape)
        for counts, indices in zip(blocks.lists[::2], blocks.lists[1::2], strict=True)
    )
    others = np.where(full[0] if full else False, np.uint8(_FULL), np.uint8(_LEFT_OUT))
    states = np.where(partial, np.uint8(_PARTIAL), others)
    if (states == states[:1]).all():
        states = states[:1]
    return states[:, :1] if (states == states[:, :1]).all() else states


def _runs(values: NDArray[Any]) -> Iterator[tuple[int, int]]:
    """Where each run of equal entries starts and stops."""
    differs = (values[1:] != values[:-1]).any(tuple(range(1, values.ndim)))
    return itertools.pairwise([0, *(np.flatnonzero(differs) + 1).tolist(), len(values)])


class Plan:
    def __init__(self, blocks: Blocks, query: Tensor, key: Tensor, value: Tensor) -> None:
        self._blocks, self._device = blocks, query.device
        self._batch, self._heads, self._queries, _ = query.shape
        self._key_batch, self._key_heads, self._keys, _ = key.shape
        self._head_size = max(key.size(3), value.size(3))
        on_host = _device.get_device_properties(query.device).host_addressable
        self._scores = _SCORES_ON_HOST if on_host else _SCORES_ELSEWHERE
        # Most tiles have one of a few patterns.
        self._flags = functools.lru_cache(64)(functools.partial(_upload, device=query.device))

    def __iter__(self) -> Iterator[Strip]:
        if 0 in (self._batch, self._heads, self._queries, self._keys):
            return
        rows = _ceil_div(self._queries, self._blocks.queries)
        columns = _ceil_div(self._keys, self._blocks.keys)
        states = _states(self._blocks, (self._batch, self._heads, rows, columns))
        for batch, head in np.ndindex(states.shape[:2]):
            batches = range(self._batch) if states.shape[0] == 1 else range(batch, batch + 1)
            heads = range(self._heads) if states.shape[1] == 1 else range(head, head + 1)
            if states[batch, head].any():
                yield from self._strips(states[batch, head], batches, heads)

    def _strips(self, states: NDArray[np.uint8], batches: range, heads: range) -> Iterator[Strip]:
        size = self._blocks.queries
        bands = [(a, a * size, min(b * size, self._queries)) for a, b in _runs(states)]
        tallest = max(stop - start for _, start, stop in bands)
        widest = min(int(np.count_nonzero(states, 1).max()) * self._blocks.keys, self._keys)
        # The queries of a group of heads form one matrix.
        group = min(self._heads // self._key_heads, len(heads))
        joins_batches = len(heads) == self._heads and self._key_batch == self._batch
        matrices = len(heads) // group * (len(batches) if joins_batches else 1)

        keys = min(widest, _KEYS)
        queries = max(_QUERIES // group, self._scores // (keys * group * matrices), 16)
        # With few queries, a copy of the keys would be larger than their scores.
        height = max(min(queries, tallest) * group, self._head_size)
        keys = min(widest, max(keys, self._scores // (height * matrices)))
        at_once = min(max(self._scores // (height * keys), 1), matrices)
        parts = list(self._parts(batches, heads, group, at_once))

        for row, start, stop in bands:
            if tiles := self._tiles(states[row], keys):
                for places in _pieces(start, stop, queries):
                    for query_heads, key_heads in parts:
                        yield Strip((*query_heads, places), key_heads, tiles)

    def _parts(
        self, batches: range, heads: range, group: int, at_once: int
    ) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice]]]:
        """The batches and heads of queries, and of their keys, with `at_once` groups in each."""
        groups, sharing = len(heads) // group, self._heads // self._key_heads
        for batch in _pieces(batches.start, batches.stop, max(at_once // groups, 1)):
            key_batch = batch if self._key_batch == self._batch else slice(0, 1)
            for part in _pieces(0, groups, at_once):
                first, stop = heads.start + part.start * group, heads.start + part.stop * group
                key_heads = slice(first // sharing, _ceil_div(stop, sharing))
                yield (batch, slice(first, stop)), (key_batch, key_heads)

    def _tiles(self, states: NDArray[np.uint8], most: int) -> list[Tile]:
        size = self._blocks.keys
        runs = [
            np.arange(start * size, min(stop * size, self._keys))
            for start, stop in _runs(states != _LEFT_OUT)
            if states[start] != _LEFT_OUT
        ]
        short = [run for run in runs if len(run) < _SHORT_RUN]
        runs = [run for run in runs if len(run) >= _SHORT_RUN]
        runs += [np.concatenate(short)] if short else []
        return [
            self._tile(run[part], states) for run in runs for part in _pieces(0, len(run), most)
        ]

    def _tile(self, keys: NDArray[np.int64], states: NDArray[np.uint8]) -> Tile:
        full = states[keys // self._blocks.keys] == _FULL
        first, stop = int(keys[0]), int(keys[-1]) + 1
        return Tile(
            slice(first, stop) if stop - first == len(keys) else _tensor(keys, self._device),
            self._flags(full.tobytes()),
            masked=not full.all(),
        )


def _tensor(values: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, copy=True)


def _upload(flags: bytes, device: torch.device) -> Tensor:
    return _tensor(np.frombuffer(flags, bool).astype(np.float32).reshape(1, 1, 1, -1), device)
