"""Boxes: rectangular regions of a tensor. Sharding and resharding are operations on these alone."""

import math
from collections.abc import Iterator
from typing import NamedTuple


class Box(NamedTuple):
    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def volume(self) -> int:
        return math.prod(self.size)

    def overlap(self, other: Box) -> Box | None:
        start = tuple(map(max, self.start, other.start, strict=True))
        size = tuple(min(a + m, b + n) - s for a, m, b, n, s in zip(*self, *other, start, strict=True))
        return Box(start, size) if all(length > 0 for length in size) else None

    def within(self, outer: Box) -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(slice(a - b, a - b + n) for a, n, b in zip(*self, outer.start, strict=True))

    def cut(self, limit: int) -> Iterator[Box]:
        """Consecutive boxes of about equal size, each of at most `limit` elements."""
        if self.volume <= limit:
            yield self
            return
        dim = next(d for d, length in enumerate(self.size) if length > 1)
        length = self.size[dim]
        count = -(-length // max(1, limit // (self.volume // length)))
        for i in range(count):
            first, last = length * i // count, length * (i + 1) // count
            start = (*self.start[:dim], self.start[dim] + first, *self.start[dim + 1 :])
            yield from Box(start, (*self.size[:dim], last - first, *self.size[dim + 1 :])).cut(limit)
