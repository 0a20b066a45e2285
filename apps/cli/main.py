"""The `nbt` program. Each command imports the library when it runs, so that `--help` loads no torch."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Annotated, override

import typer

import nbt
from nbt import NbtError

from .caption import run_caption
from .demo import run_demo
from .evaluate import run_evaluate, run_frequencies, run_score, run_split
from .options import print_message
from .train import run_consensus, run_prepare, run_train

_COMMANDS: dict[str, Callable[..., None]] = {
    "caption": run_caption,
    "demo": run_demo,
    "prepare": run_prepare,
    "train": run_train,
    "consensus": run_consensus,
    "evaluate": run_evaluate,
    "score": run_score,
    "split": run_split,
    "frequencies": run_frequencies,
}
_INTERRUPT_EXIT_STATUS = 130
_GC_ALLOCATION_THRESHOLD = 200_000  # Frequent collections among torch's many objects would slow its import.


def run_program() -> None:
    """Run `main` as the whole process.

    The process ends as soon as the exit handlers have run, because unloading torch takes time and 130 MB of memory.
    """
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    exit_status = 1
    atexit.register(lambda: os._exit(exit_status))  # The handler that is registered first runs last.
    try:
        main()
    except SystemExit as exit_request:
        exit_status = exit_request.code if isinstance(exit_request.code, int) else 1
        raise


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv`) and raise SystemExit. An error is one line and status 1."""
    logger = logging.getLogger("nbt")
    logger.handlers = [_MessageHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        _build_app()(arguments, prog_name="nbt")
    except NbtError as error:
        print_message(str(error))
        sys.exit(1)
    except OSError as error:
        cause = error.strerror or error
        print_message(f"{error.filename or 'output'}: {cause}; check the path, its permissions and the free space")
        sys.exit(1)


class _MessageHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())


def _build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_parse_global_options)
    for name, command in _COMMANDS.items():
        app.command(name)(_report_interruptions(command))
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"nbt {nbt.__version__}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Image captions whose object words come with boxes."""


def _report_interruptions(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Ctrl-C and a closed pipe print a message. Typer would exit silently."""

    @wraps(command)
    def run_command(**options: object) -> None:
        try:
            command(**options)
            sys.stdout.flush()
        except KeyboardInterrupt:
            print_message("interrupted; a job that writes to files resumes if you run the same command again")
            raise typer.Exit(_INTERRUPT_EXIT_STATUS) from None
        except BrokenPipeError as error:
            raise NbtError("output: the pipe was closed before all results were written; use --out FILE") from error

    return run_command
