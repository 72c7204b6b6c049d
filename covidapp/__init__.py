"""Classify, segment and measure pneumonia on chest CT and X-ray. For research only."""

# Imported first, since it sets environment variables that dependencies read on import.
from covidapp import telemetry as _telemetry  # noqa: F401  # isort: split
from covidapp.api import analyze, analyze_cohort, benchmark, compare, score, segment_lungs
from covidapp.core.scan import Scan
from covidapp.errors import CovidappError, DataError, OptionError, ScanError, WeightsError
from covidapp.export.case_output import write_case
from covidapp.pipeline.analysis import Analysis
from covidapp.pipeline.follow_up import FollowUp
from covidapp.readers.find import find_cases, read
from covidapp.render.stages import draw_stages
from covidapp.version import VERSION as __version__

__all__ = [
    "Analysis",
    "CovidappError",
    "DataError",
    "FollowUp",
    "OptionError",
    "Scan",
    "ScanError",
    "WeightsError",
    "__version__",
    "analyze",
    "analyze_cohort",
    "benchmark",
    "compare",
    "draw_stages",
    "find_cases",
    "read",
    "score",
    "segment_lungs",
    "write_case",
]
