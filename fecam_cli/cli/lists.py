"""Flags that take several values, with commas between them."""

from typing import Any

from fecam_cli.errors import UsageError
from fecam_cli.settings import FIELDS, Settings, flag


def split_list(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def seed_list(text: str | None) -> list[int]:
    if not all(word.isdecimal() for word in split_list(text)):
        raise UsageError(f"--seeds must be whole numbers with commas, such as 1,2,3, not '{text}'")
    return list(dict.fromkeys(map(int, split_list(text))))


def value_list(name: str, text: str) -> list[Any]:
    """The values in a list for one setting, each checked as its flag would be."""
    try:
        values = list(map(FIELDS[name]["rule"].kind, split_list(text)))
    except ValueError:
        values = []
    if not values:
        raise UsageError(f"{flag(name)} must be values with commas, such as 1,3,10, not '{text}'")
    return list(dict.fromkeys(getattr(Settings(**{name: value}), name) for value in values))
