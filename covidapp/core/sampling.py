"""Deterministic subsampling, for statistics that do not need every slice, voxel or file."""

from collections.abc import Sequence
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from covidapp.core.arrays import ArrayT

Item = TypeVar("Item")


@overload
def subsample_evenly(items: ArrayT, max_count: int) -> ArrayT: ...
@overload
def subsample_evenly(items: Sequence[Item], max_count: int) -> list[Item]: ...
def subsample_evenly(items: NDArray[Any] | Sequence[Item], max_count: int) -> NDArray[Any] | list[Item]:
    """Select `min(len(items), max_count)` evenly spaced items, in order, from the first to the last.

    An array is sampled along its first axis, and the selected items are copied. Any other sequence gives a list.
    """
    indices = np.linspace(0, len(items) - 1, min(len(items), max_count)).round().astype(np.intp)
    return items[indices] if isinstance(items, np.ndarray) else [items[index] for index in indices]
