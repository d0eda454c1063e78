"""The warnings that go with a result, so that its page can say all that the terminal said."""

import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

from fecam_cli.errors import counted
from fecam_cli.report.results import Result
from fecam_cli.store.features import FeaturesHeader

_PACKAGE = "fecam_cli"
# These modules warn of the machine, or of work that is done again. No figure depends on that, and
# the same experiment should give the same result on another day.
_OF_THE_WORK = frozenset(
    f"{_PACKAGE}.{module}"
    for module in (
        "gpus",
        "features.encoder",
        "features.encoders",
        "features.graphs",
        "features.hardware",
        "store.learner_state",
        "training.incremental",
        "run.stages.state",
        "run.studies.kept_rows",
    )
)
# Where a message has a class's name: between quotes, or as a folder in a path.
_NAME = re.compile(r"(?<=(?<!\w)')[^\n]+?(?='(?!\w))|(?<=/)[^/\n]+(?=/)")


class _Collector(logging.Handler):
    """Keeps the warnings of the thread that made it, and of the workers that start after that."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._earlier_threads = set(threading.enumerate())

    def emit(self, record: logging.LogRecord) -> None:
        in_charge = _innermost.get()
        is_worker = in_charge is None and threading.current_thread() not in self._earlier_threads
        if (in_charge is self or is_worker) and record.name not in _OF_THE_WORK:
            # A file's name may have bytes that are not UTF-8, which JSON cannot hold.
            self.messages.append(record.getMessage().encode(errors="backslashreplace").decode())


_innermost: ContextVar[_Collector | None] = ContextVar("innermost", default=None)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yield a list that gains each warning logged in the block, but not in a block within it."""
    collector, logger = _Collector(), logging.getLogger(_PACKAGE)
    token = _innermost.set(collector)
    logger.addHandler(collector)
    try:
        yield collector.messages
    finally:
        logger.removeHandler(collector)
        _innermost.reset(token)


def known_to_backbone(header: FeaturesHeader) -> list[str]:
    """Return the warning of any test images that a store lacks as the backbone knows them."""
    if not header.test_trained:
        return []
    images = counted(header.test_trained, "test image")
    return [
        f"left out {images} that the backbone was trained on: to test on all, train it again with "
        "`fecam train-base --force`"
    ]


def skipped_images(header: FeaturesHeader) -> list[str]:
    """Return the warnings that `extract` gave of the images that a store lacks."""
    warnings = known_to_backbone(header)
    if header.skipped:
        reasons = "".join(f"\n  {each.reason}" for each in header.skipped)
        warnings.append(f"skipped {counted(len(header.skipped), 'broken image')}:{reasons}")
    return warnings


def with_warnings(
    result: Result, warnings: Iterable[str], is_forgotten: Callable[[str], bool]
) -> Result:
    """Return the result with these warnings too, each once and with no forgotten class's name."""

    def unless_forgotten(name: re.Match[str]) -> str:
        return "(forgotten)" if is_forgotten(name[0]) else name[0]

    added = [_NAME.sub(unless_forgotten, warning) for warning in warnings]
    return replace(result, warnings=list(dict.fromkeys([*result.warnings, *added])))
