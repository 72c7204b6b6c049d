import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fuzzing import TARGETS


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_fuzzed_inputs_give_result_or_rejection():
    command = [sys.executable, "-m", "tests.support.fuzzing", "--count", "60"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert re.findall(r"^(\S+): .*accepted", process.stdout, re.MULTILINE) == list(TARGETS)
