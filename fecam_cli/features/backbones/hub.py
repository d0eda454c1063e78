"""Getting weights from the Hugging Face hub: the cache first, then the network, more than once."""

import logging
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from huggingface_hub import constants

from fecam_cli.errors import FecamError, first_line

log = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")
PAUSES = (1, 3)  # seconds before each further try
REFUSALS = (401, 403, 404)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


class DownloadError(FecamError):
    """Weights are neither cached nor within reach."""

    def __init__(self, name: str, error: Exception) -> None:
        causes = list(_causes(error))
        answers = (getattr(getattr(e, "response", None), "status_code", None) for e in causes)
        status = next(filter(None, answers), None)
        self.is_refusal = status in REFUSALS or bool(constants.HF_HUB_OFFLINE)
        self.is_unreachable = any(
            "Connect" in type(e).__name__ or "Proxy" in type(e).__name__ for e in causes
        )
        self.may_pass = not self.is_refusal and any(
            type(e).__module__.startswith(("http", "requests", "urllib", "socket")) for e in causes
        )
        self.reason = textwrap.shorten(
            first_line(causes[-1] if self.may_pass else error), 160, placeholder=" …"
        )
        super().__init__(
            f"cannot get the weights of {name} ({self.reason}). "
            + ("Try again later. " if self.may_pass else "Check the name. ")
            + f"For a node with no network, run `fecam fetch --backbone {name}` on one that has a "
            "network and the same HF_HOME, or give local weights with --checkpoint"
        )


def _attempt(name: str, load: Callable[[bool], Loaded], cached: bool) -> Loaded:
    try:
        return load(cached)
    except (FecamError, MemoryError):
        raise
    except Exception as error:  # each HTTP library has errors of its own
        raise DownloadError(name, error) from error


def from_hub(name: str, load: Callable[[bool], Loaded], download: bool = True) -> Loaded:
    """What `load` gives. Its argument tells it to use the cache alone."""
    try:
        return _attempt(name, load, cached=True)
    except DownloadError:
        if not download:
            raise
    for pause in PAUSES:
        try:
            return _attempt(name, load, cached=False)
        except DownloadError as failure:
            if not failure.may_pass:
                raise
            log.info("Cannot get the weights of %s (%s): trying again", name, failure.reason)
        time.sleep(pause)
    return _attempt(name, load, cached=False)
