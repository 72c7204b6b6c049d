"""Starts the web app in a subprocess on loopback, and launches Chromium. The benchmarks use this module too."""

import os
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from playwright.sync_api import Browser, sync_playwright

STARTUP_TIMEOUT_SECONDS = 90
CHROMIUM_FLAGS = [
    # The browser's own interface, and compositing on an emulated GPU, take more CPU time than the page.
    "--disable-features=InitialWebUI,WebUIReloadButton,WebUIOmniboxPopup,WebUIOmniboxAimPopup,PaintHolding",
    "--disable-gpu-compositing",
    # These keep Chromium off the network.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


class AppProcess(NamedTuple):
    url: str
    pid: int


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def run_app(command: Sequence[str], *, cwd: Path | None = None, **environment: str) -> Iterator[AppProcess]:
    """Run `command` with a free `--port` and extra `environment` variables; yield once the server responds."""
    port, deadline = find_free_port(), time.monotonic() + STARTUP_TIMEOUT_SECONDS
    url = f"http://127.0.0.1:{port}"
    arguments = [*command, "--port", str(port)]
    with subprocess.Popen(
        arguments, cwd=cwd, env=os.environ | environment, stdout=subprocess.DEVNULL, start_new_session=True
    ) as process:
        try:
            while not _is_responding(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("the app did not start")
                time.sleep(0.05)
            yield AppProcess(url, process.pid)
        finally:
            # The group includes the server that `gradio app.py` starts.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait(30)


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)


def _is_responding(url: str) -> bool:
    try:
        urllib.request.urlopen(url).close()
    except urllib.error.URLError:
        return False
    return True
