"""Thread-safe, temporary suppression of a library's warnings."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# Warning filters are process-wide, so concurrent `catch_warnings` blocks would restore each other's state.
_filters_lock = threading.RLock()


@contextmanager
def suppress_warnings(package: str) -> Iterator[None]:
    """Ignore warnings from the packages that match the regex `package`. Holds a global lock: keep the block short."""
    with _filters_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=rf"{package}(\.|$)")
        yield
