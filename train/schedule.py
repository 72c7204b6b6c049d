"""When a run's epochs end: after a number of steps, or after their part of a time limit."""

import math
import time
from collections.abc import Iterator

from train.config import TrainingConfig


class Schedule:
    """A time limit counts from construction. A resumed run gets the part of it that belongs to its remaining epochs.

    Attributes
    ----------
    step_count
        The steps of an epoch, or None under a time limit.
    """

    def __init__(self, config: TrainingConfig, record_count: int, *, first_epoch: int) -> None:
        self._epoch_count, self._first_progress = config.epochs, first_epoch / config.epochs
        batch_count = math.ceil((config.samples_per_epoch or record_count) / config.batch_size)
        self.step_count = None if config.time_limit_minutes else batch_count * config.echo_factor
        self._end_time = time.monotonic() + 60 * (config.time_limit_minutes or 0) * (1 - self._first_progress)
        self._start_time: float | None = None

    def iterate_epoch(self, epoch: int) -> Iterator[float]:
        """Yield, for each step of `epoch`, the fraction of the run that is done. There is at least one step."""
        if self.step_count:
            yield from ((epoch + (step + 1) / self.step_count) / self._epoch_count for step in range(self.step_count))
            return
        yield epoch / self._epoch_count
        # The first step includes the start of the workers and of CUDA, which must not use up the warm-up.
        self._start_time = self._start_time or time.monotonic()
        while (now := time.monotonic()) < self._end_time:
            elapsed_fraction = (now - self._start_time) / (self._end_time - self._start_time)
            progress = self._first_progress + (1 - self._first_progress) * elapsed_fraction
            if progress >= (epoch + 1) / self._epoch_count:
                return
            yield progress
