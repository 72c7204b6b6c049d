"""Per-slice parallelism with threads. OpenCV, SimpleITK and ONNX Runtime release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import cv2

from covidapp.core.resources import get_cpu_count

Item = TypeVar("Item")
Result = TypeVar("Result")

# Called with the completed fraction, from 0 to 1. It may raise to cancel the work.
ProgressCallback = Callable[[float], None]
MAX_THREADS = 8
_process_count = 1


def set_process_count(process_count: int) -> None:
    """Divide the CPUs among `process_count` worker processes, of which this is one."""
    global _process_count
    _process_count = process_count
    cv2.setNumThreads(1)


def map_slices(
    function: Callable[[Item], Result], items: Sequence[Item], progress: ProgressCallback | None = None
) -> list[Result]:
    """Apply `function` to `items` in a thread pool, and return the results in order.

    `progress` is called after each result, unless there is only one item. An exception cancels the pending items.
    """
    if len(items) == 1:
        return [function(items[0])]
    thread_count = min(-(-get_cpu_count() // _process_count), MAX_THREADS)
    pool = ThreadPoolExecutor(thread_count)
    try:
        results = []
        for result in pool.map(function, items) if thread_count > 1 else map(function, items):
            results.append(result)
            if progress:
                progress(len(results) / len(items))
        return results
    finally:
        pool.shutdown(cancel_futures=True)
