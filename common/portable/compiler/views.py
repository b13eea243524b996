"""Memory, and ways to look at it. Offsets and strides count elements."""

from __future__ import annotations

import functools
import operator
from typing import Any, Iterable, NamedTuple, Sequence, Tuple

import numpy as np

Shape = Tuple[int, ...]


def product(extents: Iterable[int]) -> int:
    return functools.reduce(operator.mul, extents, 1)


class Slot:
    """Holds an array whose shape is known only when the step runs."""

    array: Any = None


class Buffer(Slot):
    """`is_given`: its array comes from outside. `is_per_task`: each task has its own part, of equal size."""

    def __init__(self, dtype: Any, size: int, is_given: bool = False, is_per_task: bool = False) -> None:
        self.dtype, self.size, self.is_given, self.is_per_task = np.dtype(dtype), size, is_given, is_per_task

    def whole(self, shape: Sequence[int]) -> View:
        strides = [product(shape[axis + 1 :]) if extent > 1 else 0 for axis, extent in enumerate(shape)]
        return View(self, 0, tuple(shape), tuple(strides))


POSITIONS = Buffer(np.int32, 0, is_given=True)  # has no memory: element n is n


class View(NamedTuple):
    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape  # 0 for an axis that repeats, or whose extent is 1

    @property
    def size(self) -> int:
        return product(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == self.buffer.whole(self.shape).strides

    @property
    def repeats(self) -> bool:
        return any(extent > 1 and not stride for extent, stride in zip(self.shape, self.strides))

    def keeps_to_its_rows(self, rows: int) -> bool:
        """Cut this view's first axis and its buffer into that many equal parts: whether part n lies within part n."""
        if self.buffer.is_per_task or not self.shape or self.shape[0] % rows or self.buffer.size % rows:
            return False
        first, row_size = (self.shape[0] // rows, *self.shape[1:]), self.buffer.size // rows
        reaches = [(extent - 1) * stride for extent, stride in zip(first, self.strides)]
        low, high = (self.offset + sum(bound(reach, 0) for reach in reaches) for bound in (min, max))
        return first[0] * self.strides[0] == row_size and 0 <= low <= high < row_size

    def sliced(self, axis: int, places: range) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(places), strides[axis] * places.step if len(places) > 1 else 0
        return View(self.buffer, self.offset + places.start * self.strides[axis], tuple(shape), tuple(strides))

    def permuted(self, axes: Sequence[int]) -> View:
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def broadcast(self, shape: Shape) -> View:
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def reshaped(self, shape: Shape) -> View | None:
        """None if that takes a copy."""
        extents, (steps,) = merge_axes(self.shape, [self.strides])
        runs, strides = list(zip(extents, steps)), []
        for extent in reversed(shape):
            length, stride = runs.pop() if extent > 1 else (1, 0)
            if length % extent:
                return None
            strides.append(stride)
            if length > extent:
                runs.append((length // extent, stride * extent))
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


def merge_axes(shape: Shape, all_strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """The fewest axes that visit the same elements of each view in the same order."""
    extents: list[int] = []
    merged: list[list[int]] = [[] for _ in all_strides]
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        if extents and all(own[-1] == strides[axis] * extent for own, strides in zip(merged, all_strides)):
            extent *= extents.pop()
            merged = [own[:-1] for own in merged]
        extents.append(extent)
        merged = [[*own, strides[axis]] for own, strides in zip(merged, all_strides)]
    return tuple(extents), [tuple(own) for own in merged]
