"""The entry point: the one place where errors and signals become messages and exit statuses."""

import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NoReturn

from fecam_cli import interrupts, machine
from fecam_cli.cli.notes import NOTES
from fecam_cli.errors import FecamError, first_line, is_out_of_memory

log = logging.getLogger("fecam_cli")


def _explain(error: Exception) -> FecamError | None:
    """Return an error as the user is to see it, or None if it is a bug in fecam."""
    if isinstance(error, FecamError):
        return error
    if is_out_of_memory(error):
        return FecamError(
            "out of memory: lower --batch-size or --img-size, or ask for more memory. "
            "If `fit` or `evaluate` fills a GPU, use --device cpu"
        )
    if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        return FecamError(
            f"torch cannot compile the network ({first_line(error)}): "
            "use --no-compile, or make a C++ compiler available"
        )
    if isinstance(error, OSError):
        path = f"{error.filename}: " if error.filename else ""
        reason = os.strerror(error.errno) if error.errno else first_line(error)
        return FecamError(f"{path}{reason}. Check the path and its permissions")
    return None


def _stopped(stop: interrupts.Interrupted) -> NoReturn:
    log.warning("stopped by %s. %s", stop, stop.outcome)
    sys.stdout.flush()
    os._exit(stop.status)  # without waiting for threads that are deep in a library


@cache
def _parser() -> Callable[..., object]:
    from typer.main import get_command

    from fecam_cli.cli.commands import app

    return get_command(app)


def execute(arguments: list[str] | None = None) -> int:
    """Run one command line, and return its exit status."""
    log.handlers, log.propagate = [NOTES], False
    NOTES.wording = str
    # Pillow remarks on metadata that fecam does not use, and logs errors that it then raises.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
    log.setLevel(logging.INFO if machine.rank() == 0 else logging.WARNING)
    try:
        try:
            _parser()(arguments, prog_name="fecam")
        finally:
            sys.stdout.flush()  # a full disk or a closed pipe shows only now
    except SystemExit as done:
        return int(done.code or 0)
    except BrokenPipeError:  # the reader has all that it wants
        return 1
    except Exception as error:
        interrupts.check()  # a library may have wrapped the signal in an error of its own
        if (explained := _explain(error)) is None:
            raise
        log.error("%s", explained)
        return explained.status
    return 0


def _open_closed_streams() -> None:
    """Point closed streams at the null device, before a file of the run takes their number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


def main() -> NoReturn:
    try:
        _open_closed_streams()
        interrupts.install()
        machine.keep_freed_memory()
        machine.collect_garbage_less_often()
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        machine.limit_threads()
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A file is UTF-8 whatever the locale.
            encoding = None if sys.stdout.isatty() else "utf-8"
            sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
        status = execute()
        interrupts.ignore()
    except interrupts.Interrupted as stop:
        _stopped(stop)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what could not be flushed is not tried again
    gc.freeze()  # spares the interpreter a last sweep of everything that was imported
    sys.exit(status)
