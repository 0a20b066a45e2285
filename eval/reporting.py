"""The command line and the report writer that the benchmark scripts share."""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nbt.errors import NbtError
from nbt.io.files import write_atomically


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Create a parser whose help shows `description` with its line breaks."""
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--out`, which is parsed as `output_path`."""
    parser.add_argument("--out", dest="output_path", type=Path, metavar="FILE", help="also write the report, as JSON")


@contextmanager
def report_errors() -> Iterator[None]:
    """Turn an `NbtError` into its message on stderr and exit status 1. Also usable as a decorator."""
    try:
        yield
    except NbtError as error:
        sys.exit(str(error))


def write_report(report: Mapping[Any, Any] | str, output_path: Path) -> None:
    """Replace `output_path` atomically with `report`: a mapping as JSON, or text as it is."""
    with write_atomically(output_path) as temporary_path:
        temporary_path.write_text(_format_report(report) + "\n", encoding="utf-8")


def print_report(report: Mapping[str, Any], output_path: Path | None = None) -> None:
    """Print `report` as JSON, then write it to `output_path`, if given. A failed write does not lose the results."""
    print(_format_report(report), flush=True)
    if output_path:
        write_report(report, output_path)


def _format_report(report: Mapping[Any, Any] | str) -> str:
    return report if isinstance(report, str) else json.dumps(report, indent=2)
