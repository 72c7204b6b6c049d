"""The web app with a login, an adjustable clock, and example URLs on a closed loopback port.

The file that CLOCK_OFFSET_FILE names holds the seconds that are added to `time.time()`. Arguments go to `serve`.
"""

import os
import socket
import sys
import time
from pathlib import Path

from covidapp.cli import main
from covidapp.ui import examples


def run_mock_clock_app():
    offset_file, get_real_time = Path(os.environ["CLOCK_OFFSET_FILE"]), time.time
    time.time = lambda: get_real_time() + float(offset_file.read_text())
    read_rows = examples._read_rows
    # A bound socket that does not listen refuses connections, and keeps other processes off its port.
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
        examples._read_rows = lambda name: [row | {"url": url} for row in read_rows(name)]
        return main(["serve", "--auth", "me:secret", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(run_mock_clock_app())
