"""A process pool in which a crash, such as a decoder's, fails only the item that caused it."""

import gc
import heapq
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from pathlib import Path

from covidapp.core.resources import get_cpu_count, get_memory_limit_bytes
from covidapp.core.temporary import get_run_directory, set_run_directory
from covidapp.core.threads import Item, Result, set_process_count

QUEUED_PER_WORKER = 3
# The memory of a process with its libraries and models, before it has read a scan.
BYTES_PER_WORKER = 500_000_000
# The rest of the memory is left to the system and to other programs.
USABLE_MEMORY_FRACTION = 0.8
MAX_WORKERS_ON_WINDOWS = 61
# On Windows, a wait without a timeout cannot be interrupted.
POLL_INTERVAL_SECONDS = 0.5


def get_default_worker_count() -> int:
    """Return the CPU count, capped so that the workers themselves take at most half of the usable memory."""
    return max(1, int(min(get_cpu_count(), _get_usable_bytes() / (2 * BYTES_PER_WORKER))))


def run_isolated(
    function: Callable[[Item], Result],
    items: Iterator[Item],
    worker_count: int,
    on_crash: Callable[[Item], Result],
    estimate_bytes: Callable[[Item], int] = lambda _: 0,
) -> Generator[Result, None, None]:
    """Apply a function to items in worker processes. A single item runs in this process, which saves start-up time.

    Parameters
    ----------
    function, items
        Both must be picklable. About `QUEUED_PER_WORKER` items per worker are consumed ahead.
    worker_count
        The number of processes.
    on_crash
        Returns the result for an item that terminated its process.
    estimate_bytes
        Returns the memory that an item needs. An item waits until it fits beside the running ones, or is the only one.

    Yields
    ------
    The results, in the order of `items`.
    """
    first_items = list(islice(items, 2))
    if len(first_items) < 2:
        yield from map(function, first_items)
        return
    items = chain(first_items, items)
    worker_count = min(worker_count, MAX_WORKERS_ON_WINDOWS) if sys.platform == "win32" else worker_count
    existing_processes = set(multiprocessing.active_children())
    sized_items = ((item, estimate_bytes(item)) for item in items)
    available_bytes = _get_usable_bytes() - worker_count * BYTES_PER_WORKER
    pending: deque[tuple[Item, Future[Result], int]] = deque()

    def fits_in_memory(item_bytes: int) -> bool:
        # Any `worker_count` of the unfinished items may run at the same time.
        sizes = [size for _, future, size in pending if not future.done()]
        return not sizes or sum(heapq.nlargest(worker_count, [*sizes, item_bytes])) <= available_bytes

    pool = _create_pool(worker_count)
    try:
        next_item = next(sized_items, None)
        while True:
            while next_item and len(pending) < QUEUED_PER_WORKER * worker_count and fits_in_memory(next_item[1]):
                pending.append((next_item[0], _submit_item(pool, function, next_item[0]), next_item[1]))
                next_item = next(sized_items, None)
            if not pending:
                return
            if not isinstance(_wait_for_future(pending[0][1]).exception(), BrokenProcessPool):
                yield pending.popleft()[1].result()
                continue
            # Any pending item may have caused the crash, so each is retried in its own process.
            while pending:
                yield _retry_in_isolation(function, pending.popleft()[0], on_crash)
            pool = _create_pool(worker_count)
    except BaseException:
        # Otherwise shutdown would wait for every running item.
        for process in set(multiprocessing.active_children()) - existing_processes:
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _get_usable_bytes() -> float:
    return USABLE_MEMORY_FRACTION * (get_memory_limit_bytes() or math.inf)


def _wait_for_future(future: Future[Result]) -> Future[Result]:
    while not future.done():
        wait([future], POLL_INTERVAL_SECONDS)
    return future


def _submit_item(pool: ProcessPoolExecutor, function: Callable[[Item], Result], item: Item) -> Future[Result]:
    try:
        return pool.submit(function, item)
    except BrokenProcessPool as error:
        failed_future: Future[Result] = Future()
        failed_future.set_exception(error)
        return failed_future


def _retry_in_isolation(function: Callable[[Item], Result], item: Item, on_crash: Callable[[Item], Result]) -> Result:
    pool = _create_pool(1)
    try:
        return _wait_for_future(pool.submit(function, item)).result()
    except BrokenProcessPool:
        return on_crash(item)
    finally:
        pool.shutdown(wait=False)


def _create_pool(worker_count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(
        worker_count, multiprocessing.get_context("spawn"), _initialize_worker, (worker_count, get_run_directory())
    )


def _initialize_worker(worker_count: int, directory: Path) -> None:
    set_run_directory(directory)
    set_process_count(worker_count)
    # Exempt the imported modules from garbage collection, which would traverse them again and again.
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
