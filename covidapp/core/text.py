"""Text shared by user-facing messages."""

DISCLAIMER = "For research only. This is not a medical device."


def pluralize(count: int, noun: str) -> str:
    """Format a count with its noun: "1 image", "2 images"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def join_words(words: list[str]) -> str:
    """Format a list as "a, b and c"."""
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))
