"""`fecam.toml`: reading it as people type it, and writing it with its own explanations."""

import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fecam_cli.data.text import read_text
from fecam_cli.errors import FecamError, UsageError
from fecam_cli.settings import FIELDS, GROUPS, Settings, names_in, spelling_hint
from fecam_cli.store.files import check_version

VERSION = 1


def _entries(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each name and value. A name means the same in any section."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _entries(value)
        else:
            yield key.strip("-").replace("-", "_").lower(), value


def read_config(path: Path) -> Settings:
    """Return the settings in the file, or none if there is no such file."""
    if not path.exists():
        return Settings()
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}. Write lines such as seed = 1 or "
            "dataset = 'photos', with text in single quotes"
        ) from None

    version = table.pop("format_version", VERSION)
    if not isinstance(version, int):
        raise UsageError(f"{path}: format_version must be {VERSION}, not {version!r}")
    check_version(path, version, VERSION)

    values: dict[str, Any] = {}
    for name, value in _entries(table):
        if name not in FIELDS:
            hint = spelling_hint(name, FIELDS)
            raise UsageError(f"{path} has the unknown setting '{name}'", hint)
        if values.setdefault(name, value) != value:
            raise UsageError(f"{path} sets '{name}' twice", "remove one of the lines")
    try:
        settings = Settings(**values)
    except FecamError as error:
        raise UsageError(f"in {path}, the value for {error}") from None
    try:
        settings.check_task_sizes()
    except FecamError as error:
        raise UsageError(f"in {path}, {error}") from None
    return settings


def format_config(settings: Settings) -> str:
    """Return the text of a file with these settings, and every other one as a comment."""
    lines = [
        "# Settings for the fecam commands in this run directory. A flag overrides a line here.",
        "# Relative paths start from the folder in which you type the command.",
        "# To start from another preset, run `fecam init --preset NAME --force`.",
        f"format_version = {VERSION}",
    ]
    values = settings.given()
    for group in GROUPS:
        lines += ["", f"[{group}]"]
        for name in names_in(group):
            blank = f"# {name} = <{FIELDS[name]['rule'].metavar or 'true|false'}>"
            value = json.dumps(values.get(name), ensure_ascii=False).replace("\x7f", "\\u007f")
            lines += [f"# {FIELDS[name]['help']}", f"{name} = {value}" if name in values else blank]
    return "\n".join(lines) + "\n"
