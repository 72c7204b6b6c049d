"""The `demo` of app.py, mounted at /mounted in another web app with Gradio's defaults. It takes `--port PORT`."""

import sys

import fastapi
import uvicorn

from app import demo

if __name__ == "__main__":
    import gradio as gr

    parent = fastapi.FastAPI()
    parent.get("/")(lambda: "The parent app")
    gr.mount_gradio_app(parent, demo, "/mounted")
    uvicorn.run(parent, port=int(sys.argv[-1]), log_level="warning", timeout_graceful_shutdown=1)
