"""Weights from the Hugging Face Hub."""

from pathlib import Path

import httpx2
from huggingface_hub import errors, snapshot_download

from covidapp.errors import WeightsError
from covidapp.models.manifest import MANIFEST_FILE_NAME, MODEL_CARD_FILE_NAME

ALLOWED_FILE_PATTERNS = [MANIFEST_FILE_NAME, "*.onnx", MODEL_CARD_FILE_NAME]


def download_weights(address: str) -> Path:
    """Download `OWNER/REPO[@REVISION]`, and return its directory. Offline, the cached copy is used.

    Raises
    ------
    WeightsError
        If `address` is invalid or unknown, or the download fails and there is no cached copy.
    """
    repo, _, revision = address.partition("@")
    try:
        return Path(snapshot_download(repo, revision=revision or None, allow_patterns=ALLOWED_FILE_PATTERNS))
    except errors.HFValidationError as error:
        raise WeightsError(f"hf://{address} is not of the form hf://OWNER/REPO[@REVISION].") from error
    except errors.RevisionNotFoundError as error:
        raise WeightsError(f"The Hub repository {repo} has no revision {revision}.") from error
    except errors.RepositoryNotFoundError as error:
        raise WeightsError(
            f"The Hub has no repository {repo}, or it is private. Check the name, or set HF_TOKEN."
        ) from error
    except (errors.LocalEntryNotFoundError, httpx2.TransportError) as error:
        raise WeightsError(f"The Hub cannot be reached, and hf://{address} is not in the cache.") from error
    except (OSError, httpx2.HTTPError) as error:
        raise WeightsError(f"hf://{address} could not be downloaded: {error}") from error
