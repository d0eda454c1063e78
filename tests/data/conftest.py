from dataclasses import replace

import pytest

from fecam_cli.data.known import ON_DISK


@pytest.fixture(autouse=True)
def _no_real_downloads(monkeypatch, tmp_path):
    """Point every download at a missing local file, and the cache at an empty folder."""
    monkeypatch.delenv("FECAM_DATA_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, known in ON_DISK.items():
        if known.archive and known.archive.url:
            archive = replace(known.archive, url=(tmp_path / "nowhere").as_uri())
            monkeypatch.setitem(ON_DISK, name, replace(known, archive=archive))
