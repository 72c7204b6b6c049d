"""Training, calibration and evaluation."""

# First, since it must act before any dependency is imported.
from covidapp import telemetry as _telemetry  # noqa: F401
