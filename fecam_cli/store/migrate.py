"""What files of earlier format versions lack. No other module knows of those versions.

A header is upgraded as it is read, and the file stays as it is. Files are always written in the
newest version.
"""

from collections.abc import Collection, Mapping
from typing import Any

from fecam_cli.records import Source, digest

Fields = dict[str, Any]  # a header, as JSON gives it


def upgrade_header(kind: str, version: int, fields: Fields) -> Fields:
    """Return the fields that the header of this kind of file has in the newest version."""
    if kind == "fecam-checkpoint" and version < 3:
        return fields | {"checksum": fields["weights"]}  # one digest served as both
    if kind == "fecam-forgotten" and version < 3:
        return fields | {"erased": fields["digests"]}  # any of them may have come from `forget`
    return fields


def header_sum(version: int, text: str) -> str:
    """Return the checksum of a checkpoint's header. Before version 3, it left out the version."""
    return digest(text) if version < 3 else digest(version, text)


def may_have_forgotten(
    *,
    was_edited: bool,
    source: Source,
    fitted_store: str | None,
    classes: Collection[str],
    classes_in_store: Collection[str] | None,
    owns_store: bool,
) -> bool:
    """Return whether a classifier of version 1 may have forgotten classes, which it never recorded.

    `fitted_store` is the identity of the store that it was fitted on, and `classes_in_store` has
    that store's classes if it is still there.
    """
    if not (was_edited and fitted_store):
        return False
    if fitted_store != source.identity:  # `forget` has purged the store
        return True
    if classes_in_store is not None:
        return not set(classes_in_store).issubset(classes)
    return not owns_store


def seed_of_result(seed: int | None, settings: Mapping[str, Any]) -> int | None:
    """Return the seed of one of fecam's results. Version 1 has it only among the settings."""
    return settings.get("seed") if seed is None else seed
