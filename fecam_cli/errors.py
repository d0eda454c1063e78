"""The errors that users see. Each message names the cause and the remedy."""

from collections.abc import Iterable


class FecamError(ValueError):
    """The job cannot go on. `cause` says why, and `remedy` says what to do about it.

    Both spell a setting as its flag (--img-size) and a command in backticks (`fecam undo`). Each
    caller rewords those for its own user: see `fecam_cli.wording`.
    """

    status = 1  # the exit status of the command line

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause}: {self.remedy}" if self.remedy else self.cause


class UsageError(FecamError):
    """A flag or setting is wrong."""

    status = 2


class MissingInputError(FecamError):
    """An input that an earlier stage makes is missing or outdated. `Run` adds the remedy."""

    def __init__(self, cause: str, stage: str) -> None:
        super().__init__(cause)
        self.stage = stage


class CannotFitError(FecamError):
    """The classifier's settings do not suit the features, though others might."""


class DivergedError(FecamError):
    """A training has ended in numbers that are not finite."""


class RowError(FecamError):
    """One row of a comparison has failed, for a reason that the other rows do not share."""


class GraphError(FecamError):
    """A network cannot be turned into an ONNX graph."""


class MissingExtraError(FecamError):
    """A feature needs one of the package's optional extras."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(
            f"{feature} needs the optional '{extra}' extra",
            f'run pip install ".[{extra}]" in your clone of fecam',
        )


def some(names: Iterable[object], most: int = 5) -> str:
    """Return the first few names for a message, such as "'a', 'b' and 7 more"."""
    quoted = [f"'{name}'" for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 class" or "1,200 images"."""
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


def first_line(error: BaseException) -> str:
    """Return the gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether Python, torch or a device has run out of memory. Each says so differently."""
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "_alloc_failed")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
