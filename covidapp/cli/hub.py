"""Publishing weights, and deploying the web app, on the Hugging Face Hub."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path

import httpx2
from huggingface_hub import HfApi, SpaceHardware, errors

from covidapp.core.temporary import get_run_directory
from covidapp.core.text import DISCLAIMER
from covidapp.errors import CovidappError, WeightsError
from covidapp.models.manifest import MANIFEST_FILE_NAME, MODEL_CARD_FILE_NAME
from covidapp.models.weights import HUB_PREFIX, ModelRegistry, get_bundled_weights_directory, load_weights

HARDWARE = {"cpu": SpaceHardware.CPU_BASIC, "zerogpu": SpaceHardware.ZERO_A10G}
_SPACE_CARD = """---
title: covidapp
emoji: 🫁
sdk: gradio
sdk_version: {gradio}
python_version: "3.12"
app_file: app.py
short_description: Outline and measure pneumonia on chest CT and X-ray
---

{disclaimer}
"""
_SPACE_APP = """import sys

from covidapp.cli import main

if __name__ == "__main__":
    sys.exit(main([*{arguments!r}, *sys.argv[1:]]))
"""


def publish_weights(weights: ModelRegistry, repo: str, *, private: bool = False) -> str:
    """Upload the models, their manifest and their model card. Other files in the directory are not uploaded.

    Parameters
    ----------
    weights, repo
        The weights, and the destination as OWNER/REPO.
    private
        Whether a new repository is private.

    Returns
    -------
    The address hf://OWNER/REPO@REVISION.

    Raises
    ------
    CovidappError
        If the model card is missing, a checksum is wrong, or the Hub request fails.
    """
    if not (weights.directory / MODEL_CARD_FILE_NAME).is_file():
        raise WeightsError(f"The weights directory has no model card. Write its {MODEL_CARD_FILE_NAME} first.")
    weights.verify_checksums()
    with _translate_hub_errors():
        repo = HfApi().create_repo(repo, private=private or None, exist_ok=True).repo_id
        commit = HfApi().upload_folder(
            repo_id=repo,
            folder_path=weights.directory,
            allow_patterns=_list_weights_files(weights),
            commit_message="Publish weights",
        )
    return f"{HUB_PREFIX}{repo}@{commit.oid}"


def deploy_space(repo: str, *, hardware: str | None = None, weights: str | None = None, private: bool = False) -> str:
    """Upload this installation as a Space.

    Parameters
    ----------
    repo, private
        The destination as OWNER/REPO, and whether a new Space is private.
    hardware
        A key of `HARDWARE`. By default an existing Space keeps its hardware.
    weights
        An hf:// address is referenced; a directory is uploaded with the app.

    Returns
    -------
    The Space's URL.

    Raises
    ------
    CovidappError
        If the weights are invalid, or the Hub request fails.
    """
    with tempfile.TemporaryDirectory(dir=get_run_directory()) as name:
        _assemble_space(Path(name), weights)
        with _translate_hub_errors():
            api = HfApi()
            url = api.create_repo(
                repo,
                repo_type="space",
                space_sdk="gradio",
                space_hardware=HARDWARE[hardware] if hardware else None,
                private=private or None,
                exist_ok=True,
            )
            # A Space rejects binary files pushed with Git, but accepts them from upload_folder.
            api.upload_folder(
                repo_id=url.repo_id,
                repo_type="space",
                folder_path=name,
                delete_patterns=["covidapp/*", "weights/*"],
                commit_message="Deploy covidapp",
            )
            if hardware:
                api.request_space_hardware(url.repo_id, HARDWARE[hardware])
    return str(url)


def _assemble_space(directory: Path, source: str | None) -> None:
    weights = load_weights(source)
    weights.verify_checksums()
    shutil.copytree(
        Path(__file__).parents[1], directory / "covidapp", ignore=shutil.ignore_patterns("__pycache__", "weights")
    )
    arguments = ["serve"]
    if source and source.startswith(HUB_PREFIX):
        arguments += ["--weights", source]
    else:
        (directory / "weights").mkdir()
        for file in _list_weights_files(weights):
            shutil.copyfile(weights.directory / file, directory / "weights" / file)
    # The file is next to the weights, in a wheel and in a checkout, which has no package metadata.
    requirements = get_bundled_weights_directory().with_name("requirements.txt").read_text("utf-8").splitlines()
    # ZeroGPU needs it, and the hardware can be changed on the Hub at any time.
    requirements.append("spaces")
    file_contents = {
        "requirements.txt": "\n".join(requirements) + "\n",
        "app.py": _SPACE_APP.format(arguments=arguments),
        MODEL_CARD_FILE_NAME: _SPACE_CARD.format(gradio=version("gradio"), disclaimer=DISCLAIMER),
    }
    for name, text in file_contents.items():
        (directory / name).write_text(text, encoding="utf-8")


def _list_weights_files(weights: ModelRegistry) -> list[str]:
    names = [
        MANIFEST_FILE_NAME,
        MODEL_CARD_FILE_NAME,
        *(entry.spec.file_name for entry in weights.manifest.models.values()),
    ]
    return [name for name in names if (weights.directory / name).is_file()]


@contextmanager
def _translate_hub_errors() -> Iterator[None]:
    try:
        yield
    except httpx2.TransportError as error:
        raise CovidappError("The Hub cannot be reached.") from error
    except (errors.HfHubHTTPError, errors.LocalTokenNotFoundError, ValueError) as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == HTTPStatus.PAYMENT_REQUIRED:
            raise CovidappError(
                "The Hub requires a paid plan for this. A free account can deploy a Space with `--hardware zerogpu`."
            ) from error
        raise CovidappError(
            f"The Hub refused. Log in with `hf auth login`, with a token that may write. {error}"
        ) from error
