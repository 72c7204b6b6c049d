"""Exceptions whose messages are shown to the user."""

from collections.abc import Iterator
from contextlib import contextmanager


class CovidappError(Exception):
    """The base class of errors caused by the input or the configuration, and not by a bug."""


class ScanError(CovidappError):
    """The input cannot be read or analysed. The message holds no file name and no header text."""


class WeightsError(CovidappError):
    """The weights cannot be found, fetched or verified."""


class OptionError(CovidappError, ValueError):
    """An option or argument has an invalid value."""


class DataError(CovidappError):
    """A CSV table, a training set or a directory of masks is invalid."""


@contextmanager
def translate_unexpected_errors() -> Iterator[None]:
    """Convert any exception to a `ScanError`, so that one case cannot stop a cohort.

    The original message is dropped, since it may quote the file.
    """
    try:
        yield
    except CovidappError:
        raise
    except MemoryError as error:
        raise ScanError("There is not enough memory for this case.") from error
    except Exception as error:
        raise ScanError(
            f"This case could not be analysed, for a reason that covidapp does not know ({type(error).__name__})."
        ) from error
