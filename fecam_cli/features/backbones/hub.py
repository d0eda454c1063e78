"""Getting weights from the Hugging Face hub: the cache first, then the network, more than once."""

import logging
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError

from fecam_cli.errors import FecamError, first_line

log = logging.getLogger(__name__)

Loaded = TypeVar("Loaded")
PAUSES = (1, 3)  # seconds before each further try
UNAUTHORIZED = 401
REFUSALS = (UNAUTHORIZED, 403, 404)
LOG_IN = "log in with `hf auth login` or the environment variable HF_TOKEN"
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
        status = next(filter(None, statuses), None)
        is_refusal = status in REFUSALS or constants.HF_HUB_OFFLINE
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
        self.is_gated = any(isinstance(each, GatedRepoError) for each in causes)
        if self.is_gated:
            self.reason = "its repository is gated"
            advice = f"ask for access on its page at huggingface.co, and {LOG_IN}"
        elif self.is_transient:
            advice = "try again later"
        elif status == UNAUTHORIZED:  # a stranger cannot tell a private repository from none
            advice += f", and if the repository is private, {LOG_IN}"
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
