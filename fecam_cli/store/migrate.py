"""What files of earlier format versions lack. No other module knows of those versions.

A header is upgraded as it is read, and the file stays as it is. Files are always written in the
newest version.
"""

from typing import Any

Fields = dict[str, Any]  # a header, as JSON gives it


def upgrade_header(kind: str, version: int, fields: Fields) -> Fields:
    """Return the fields that the header of this kind of file has in the newest version."""
    if kind == "fecam-checkpoint" and version < 3:
        return fields | {"checksum": fields["weights"]}  # one digest served as both
    if kind == "fecam-forgotten" and version < 3:
        return fields | {"erased": fields["digests"]}  # any of them may have come from `forget`
    return fields
