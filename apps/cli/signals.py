"""Cleanup on termination signals."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_TERMINATION_SIGNALS = [member for member in signal.Signals if member.name in {"SIGHUP", "SIGTERM"}]


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, so that context managers delete their temporary files.

    A signal that is ignored, as SIGHUP is under nohup, stays ignored.
    """
    with ExitStack() as stack:
        for signal_number in _TERMINATION_SIGNALS:
            if signal.getsignal(signal_number) == signal.SIG_DFL:
                signal.signal(signal_number, signal.default_int_handler)
                stack.callback(signal.signal, signal_number, signal.SIG_DFL)
        yield
