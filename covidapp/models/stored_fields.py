"""Dataclass fields whose key in the weights manifest differs from their name."""

from dataclasses import fields
from typing import Any


def stored_as(key: str) -> dict[str, str]:
    """Return the field metadata that pydantic reads as an alias."""
    return {"alias": key}


def format_with_stored_keys(instance: Any) -> str:
    """Return a dataclass' repr with its stored keys. A training run resumes only if this is unchanged."""
    items = (f"{item.metadata.get('alias', item.name)}={getattr(instance, item.name)!r}" for item in fields(instance))
    return f"{type(instance).__name__}({', '.join(items)})"
