"""Thread control for NumPy's OpenBLAS."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from threading import RLock
from typing import Any

from threadpoolctl import ThreadpoolController

_limit_lock = RLock()  # The thread count is global to the process.


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run matrix products on the calling thread, as a context manager or a decorator.

    After a threaded product, OpenBLAS's workers spin, which slows the torch or OpenVINO call that follows.
    """
    with _limit_lock, _get_controller().limit(limits=1):
        yield


@cache
def _get_controller() -> Any:
    return ThreadpoolController().select(internal_api="openblas")
