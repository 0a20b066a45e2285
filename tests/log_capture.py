"""Capturing nbt's log, whose propagation the command line turns off."""

import logging
from contextlib import contextmanager
from io import StringIO


@contextmanager
def capture_log():
    """Yield a StringIO that receives the messages of level INFO and above."""
    logger = logging.getLogger("nbt")
    handler = logging.StreamHandler(StringIO())
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.stream
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
