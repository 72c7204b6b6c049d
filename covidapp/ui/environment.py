"""Gives Gradio a private cache, and turns its run history off. Import it before Gradio.

By default all Gradio apps on a computer share one cache, and each serves all of it.
"""

import os
import sys
from pathlib import Path

from covidapp.core.temporary import get_run_directory


def is_reloading() -> bool:
    """Whether `gradio app.py` is running app.py again, to replace the app in a server that has already started."""
    return "gradio" in sys.modules and not sys.modules["gradio"].NO_RELOAD


if not is_reloading():
    os.environ.update(GRADIO_TEMP_DIR=str(get_run_directory().resolve() / "gradio"), GRADIO_RUN_HISTORY="False")
CACHE_DIRECTORY = Path(os.environ["GRADIO_TEMP_DIR"])
CACHE_DIRECTORY.mkdir(exist_ok=True)
