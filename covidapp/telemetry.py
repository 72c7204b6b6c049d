"""Disables the telemetry of dependencies. They read these variables on import, so import this module first."""

import os

os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    GRADIO_ANALYTICS_ENABLED="False",
)
