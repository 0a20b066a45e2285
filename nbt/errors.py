"""The exception for invalid input and missing resources."""

from collections.abc import Sequence

MAX_LISTED_NAMES = 10


class NbtError(Exception):
    """Invalid input or a missing resource. The message names the file or value, the cause and the remedy."""


def format_truncated_list(names: Sequence[str]) -> str:
    """Join the first `MAX_LISTED_NAMES` of `names` for a message, and append the number of omitted names."""
    text = ", ".join(names[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
