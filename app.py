"""The web app. `python app.py` is the same as `covidapp serve`; `demo` is for `gradio app.py` and for mounting."""

import sys

from covidapp.cli import main
from covidapp.ui.blocks import create_app
from covidapp.ui.environment import is_reloading

if __name__ == "__main__" and not is_reloading():
    sys.exit(main(["serve", *sys.argv[1:]]))

demo = create_app()
