"""Storing results in a weights manifest, and writing its content into the model card and the docs.

Generated text goes between `<!-- table KEY -->` or `<!-- list limits -->` and `<!-- end -->`.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from covidapp.models.evaluation_results import EvaluationResults
from covidapp.models.manifest import MANIFEST_FILE_NAME, MODEL_CARD_FILE_NAME, Manifest
from covidapp.render.evidence_tables import build_tables, format_markdown

_GENERATED_BLOCK = re.compile(r"(<!-- (table|list) ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def save_results(results: EvaluationResults, weights_directory: Path) -> None:
    """Merge `results` into the manifest in `weights_directory`."""
    manifest = Manifest.load(weights_directory / MANIFEST_FILE_NAME)
    manifest.evaluation_results.update(results)
    manifest.save(weights_directory / MANIFEST_FILE_NAME)


def update_documents(weights_directory: Path, documents: Iterable[Path]) -> None:
    """Rewrite the generated blocks of the model card in `weights_directory`, and of `documents`."""
    manifest = Manifest.load(weights_directory / MANIFEST_FILE_NAME)
    for path in (*weights_directory.glob(MODEL_CARD_FILE_NAME), *documents):
        path.write_text(fill_document(path.read_text(encoding="utf-8"), manifest), encoding="utf-8")


def fill_document(document: str, manifest: Manifest) -> str:
    """Return the Markdown `document` with its generated blocks filled from `manifest`."""
    tables = build_tables(manifest)

    def fill_block(match: re.Match[str]) -> str:
        opening, block_type, key, closing = match.groups()
        if block_type == "list":
            content = "".join(f"- {limitation}\n" for limitation in manifest.known_limitations)
        else:
            content = format_markdown(tables[key]) if key in tables else "Not measured.\n"
        return f"{opening}{content}{closing}"

    return _GENERATED_BLOCK.sub(fill_block, document)
