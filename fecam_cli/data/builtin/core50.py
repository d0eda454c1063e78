"""CORe50: 50 objects, filmed in 11 sessions, which are its domains."""

import re
from pathlib import Path

from fecam_cli.data.builtin.base import Archive, Builtin
from fecam_cli.data.dataset import natural_order
from fecam_cli.data.folders import LayoutError, subfolders
from fecam_cli.data.readers.class_folders import samples_below
from fecam_cli.data.samples import Sample
from fecam_cli.errors import some

SESSIONS = {f"s{n}": "test" if n in (3, 7, 10) else "train" for n in range(1, 12)}


def _has_objects(root: Path) -> bool:
    """Return whether the sessions' folders hold only folders such as o1 and o2."""
    objects = [each for session in SESSIONS for each in subfolders(root / session)]
    return bool(objects) and all(re.fullmatch(r"o\d+", each.name) for each in objects)


def _read(root: Path) -> list[Sample]:
    """Return the samples of all sessions, each with its session as its domain."""
    samples = [
        sample._replace(domain=session)
        for session, split in SESSIONS.items()
        for sample in samples_below(root / session, root, split)
    ]
    present = {sample.domain for sample in samples}
    if missing := [session for session in SESSIONS if session not in present]:
        raise LayoutError(f"{root} has no images in {some(missing)}", "unpack it again")
    return samples


CORE50 = Builtin(
    name="core50",
    classes=50,
    aliases=("core50_128x128",),
    layout="s<1 to 11>/o<1 to 50>/*.png",
    read=_read,
    order=lambda _, names: natural_order(names),
    matches=lambda root: any(root.glob("s1/o1/C_01_01_*")),
    may_match=_has_objects,
    archive=Archive(
        "core50_128x128.zip",
        "core50_128x128",
        "745f3373fed08d69343f1058ee559e13",
        "http://bias.csr.unibo.it/maltoni/download/core50/core50_128x128.zip",
    ),
)
