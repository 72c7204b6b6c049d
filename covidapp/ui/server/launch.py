"""Serving the web app, with defaults that are safe on a public link."""

import os
import threading
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from covidapp.ui.blocks import CovidappBlocks
from covidapp.ui.panels.connection import PURPOSE
from covidapp.ui.server.limits import MAX_UPLOAD_BYTES, SafetyMiddleware

# Most wait for a semaphore: a class of 25 can have 50 drawings pending, and each page's redraws must get past them.
MAX_THREADS = 256
SYSTEM_FONTS = ["system-ui", "-apple-system", "Segoe UI", "Roboto", "sans-serif"]
LOGIN_MESSAGE = (
    f"<b>covidapp</b><br>{PURPOSE} Its host has the name and password.<br>If this form is embedded in another site, "
    'your browser may block the login. Then <a href="." target="_blank" style="text-decoration:underline">open the app '
    "in its own tab</a>."
)
_PRELOADED_MODULES = ("covidapp.readers.dicom.pixels", "skimage.segmentation", "skfuzzy.cluster", "scipy.ndimage")


def get_server_options(demo: CovidappBlocks) -> dict[str, Any]:
    """Return the keyword arguments that `demo.launch` and `gr.mount_gradio_app` should both be given."""
    theme = gr.themes.Default(primary_hue="sky", neutral_hue="slate", font=SYSTEM_FONTS, font_mono=["monospace"])
    # For the login's button: Gradio's own shades are too light for its white text.
    theme.set(button_primary_background_fill="*primary_700", button_primary_background_fill_dark="*primary_700")
    return {
        "auth_message": LOGIN_MESSAGE,
        "max_file_size": MAX_UPLOAD_BYTES,
        "app_kwargs": {"middleware": [Middleware(SafetyMiddleware, quota=demo.quota)]},
        "enable_monitoring": False,
        "mcp_server": False,
        "footer_links": ["api"],
        "theme": theme,
    }


def serve(
    demo: CovidappBlocks,
    stop_event: threading.Event,
    *,
    host: str | None,
    port: int | None,
    share: bool,
    auth: tuple[str, str] | None,
    allowed_hosts: Sequence[str] | None = None,
) -> None:
    """Serve `demo` until `stop_event` is set, or until Ctrl-C. `allowed_hosts` limits the Host header."""
    options = get_server_options(demo)
    options["app_kwargs"]["middleware"].append(Middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts))
    demo.launch(
        server_name=host or ("0.0.0.0" if os.environ.get("SPACE_ID") else "127.0.0.1"),
        server_port=port,
        share=share,
        auth=auth,
        # A Space would turn it on, and start Node.js for a page that has nothing to render before it connects.
        ssr_mode=os.environ.get("GRADIO_SSR_MODE", "").lower() == "true",
        max_threads=MAX_THREADS,
        prevent_thread_lock=True,
        quiet=True,
        **options,
    )
    print(f"covidapp is at {demo.local_url}. Ctrl-C stops it.", flush=True)
    try:
        demo.store.cache.decoders.start_idle_worker()
        for name in _PRELOADED_MODULES:
            import_module(name)
        # On Windows, a wait without a timeout cannot be interrupted.
        while not stop_event.wait(1):
            pass
    finally:
        for session in demo.store.list_sessions():
            session.delete_upload()
        demo.close(verbose=False)
