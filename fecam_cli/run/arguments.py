"""Checking the arguments of `Run`'s methods that are not settings."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fecam_cli.errors import UsageError

PathLike = str | os.PathLike[str]


def check_type(name: str, value: object, kind: Any, expected: str) -> None:
    """Refuse an argument that is not of this kind. `expected` completes "must be …"."""
    if not isinstance(value, kind):
        raise UsageError(f"`{name}` must be {expected}, not {value!r}")


def as_path(name: str, value: PathLike) -> Path:
    """Return an argument as a path, with ~ expanded as a shell would."""
    check_type(name, value, str | os.PathLike, "a path")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (Path's own may raise)


def one_or_many(name: str, values: PathLike | Iterable[PathLike]) -> list[str]:
    """Return a name or a path, or several of them, as a list of strings."""
    is_many = isinstance(values, Iterable) and not isinstance(values, str)
    listed: list[Any] = list(values) if is_many else [values]  # type: ignore[arg-type]
    for value in listed:
        check_type(name, value, str | os.PathLike, "text, or a list of texts")
    return [os.fspath(value) for value in listed]
