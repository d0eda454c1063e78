"""Stop signals become an exception, so that a stage can save its work on the way out.

Only the main thread gets it. That one decides whether other threads may finish their work.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_received: int | None = None
_deferred = False


class Interrupted(BaseException):
    """The job was asked to stop."""

    def __init__(self, number: int) -> None:
        name = signal.Signals(number).name
        super().__init__(f"Ctrl-C ({name})" if number == signal.SIGINT else name)
        self.status = 128 + number
        self.outcome = "Nothing was changed"  # a command that has begun says what is true of it


def install() -> None:
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK"):  # Windows has only some
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), _handle)


def ignore() -> None:
    """Ignore signals from now on, since the work is done and the process is about to end."""
    global _deferred
    _deferred = True


def _handle(number: int, _frame: object) -> None:
    global _received
    if _received is None:  # SLURM sends SIGTERM twice; the second must not cut the saving short
        _received = number
        if not _deferred:
            check()


def received() -> int | None:
    return _received


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def check() -> None:
    """Raise if a signal has come. Loops call this, as other code may swallow the first raise."""
    if _received is not None and _is_main_thread():
        raise Interrupted(_received)


@contextmanager
def deferred() -> Iterator[None]:
    """Hold signals back until the block ends."""
    global _deferred
    if not _is_main_thread():
        yield
        return
    outer, _deferred = _deferred, True
    try:
        yield
    finally:
        _deferred = outer
    if not outer:
        check()
