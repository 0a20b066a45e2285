"""The entry point of `python -m nbt_apps`."""

from .cli.main import run_program

run_program()
