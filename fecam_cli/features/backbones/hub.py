"""Getting weights from the Hugging Face hub: the cache first, then the network, more than once."""

import logging
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants

from fecam_cli.errors import FecamError, first_line

log = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")
PAUSES = (1, 3)  # seconds before each further try
REFUSALS = (401, 403, 404)
_HTTP_LIBRARIES = ("http", "requests", "urllib", "socket")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and each one that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


class DownloadError(FecamError):
    """Weights are neither cached nor within reach."""

    def __init__(self, name: str, error: Exception, revision: str | None = None) -> None:
        causes = list(_causes(error))
        statuses = (getattr(getattr(e, "response", None), "status_code", None) for e in causes)
        is_refusal = next(filter(None, statuses), None) in REFUSALS or constants.HF_HUB_OFFLINE
        is_from_network = any(type(e).__module__.startswith(_HTTP_LIBRARIES) for e in causes)
        self.is_transient = is_from_network and not is_refusal
        self.revision = revision
        self.reason = textwrap.shorten(
            first_line(causes[-1] if self.is_transient else error), 160, placeholder=" …"
        )
        if revision:
            weights = f"{name} at the revision that this run was made with, {revision}"
            advice = "check that the hub still has it"
            fetch = "`fecam fetch` with this run's --run-dir"
        else:
            weights, advice, fetch = name, "check the name", f"`fecam fetch --backbone {name}`"
        if self.is_transient:
            advice = "try again later"
        super().__init__(
            f"cannot get the weights of {weights} ({self.reason})",
            f"{advice}. For a machine with no internet, run {fetch} on one "
            "that has it and the same HF_HOME, or give local weights with --checkpoint",
        )


def revision_of(cached_file: object) -> str | None:
    """Return the commit of a file in the hub's cache, which keeps it in snapshots/COMMIT/."""
    if not isinstance(cached_file, str):
        return None
    folders = (each for each in Path(cached_file).parents if each.parent.name == "snapshots")
    return next((folder.name for folder in folders), None)


def from_hub(name: str, load: Callable[[bool], Loaded], revision: str | None = None) -> Loaded:
    """Return `load(cached=True)` if the cache has the weights, and else `load(cached=False)`.

    A download that fails is tried again a few times. `name` and `revision` are only for the error.
    """

    def attempt(cached: bool) -> Loaded:
        try:
            return load(cached)
        except (FecamError, MemoryError):
            raise
        except Exception as error:  # each HTTP library has errors of its own
            raise DownloadError(name, error, revision) from error

    with suppress(DownloadError):
        return attempt(cached=True)
    for pause in PAUSES:
        try:
            return attempt(cached=False)
        except DownloadError as failure:
            if not failure.is_transient:
                raise
            log.info("Cannot get the weights of %s (%s): trying again", name, failure.reason)
        time.sleep(pause)
    return attempt(cached=False)
