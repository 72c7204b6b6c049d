"""The description of the hardware and software that a table was measured on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from covidapp.core.resources import get_cpu_count
from covidapp.version import VERSION


def describe_machine() -> str:
    cpu_info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    return (
        f"Measured with covidapp {VERSION} on {get_cpu_count()} cores ({match[1] if match else platform.processor()}, "
        f"{torch.backends.cpu.get_cpu_capability()}), with Python {platform.python_version()}, "
        f"ONNX Runtime {version('onnxruntime')} and torch {version('torch')}."
    )
