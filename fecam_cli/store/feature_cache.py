"""`feature-cache/`: the features of photos that were sorted, scored or shown, but not taught.

It is one SQLite table from keys to values, which several programs may use at once. It holds no name
of a file or of a class. A cache that cannot be used only costs time, so no fault in it is an error.
"""

import hashlib
import logging
import os
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from fecam_cli.records import Network, digest
from fecam_cli.store.features import Features

log = logging.getLogger(__name__)

FILE_NAME = "version-3.sqlite"
MOST_ROWS = 500_000  # two for each photo; beyond them, the oldest go
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


def file_stamp(path: Path) -> bytes | None:
    """Return bytes that change whenever the file does, or None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    numbers = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(os.fsencode(path.absolute()) + repr(numbers).encode()).digest()[:16]


class FeatureCache:
    """One network's part of the cache, for one thread. With no `folder`, it keeps nothing."""

    def __init__(self, folder: Path | None, network: Network) -> None:
        self._file = folder and folder / FILE_NAME
        how = (*network.definition, network.precision, network.preprocessing.draft)
        self._prefix = bytes.fromhex(digest(*how))
        self._connection: sqlite3.Connection | None = None

    def fingerprint_of(self, stamp: bytes) -> int | None:
        """Return the fingerprint of the photo in the file with this `file_stamp`, if known."""
        value = self._get(stamp)
        return None if value is None else int.from_bytes(value)

    def features_of(self, fingerprint: int) -> Features | None:
        value = self._get(fingerprint.to_bytes(8))
        return None if value is None else np.frombuffer(value, "<f4")

    def keep(self, features: dict[int, Features], fingerprints: dict[bytes, int]) -> None:
        """Store features by their fingerprints, and fingerprints by the stamps of their files."""
        values = {key.to_bytes(8): row.astype("<f4").tobytes() for key, row in features.items()}
        values |= {stamp: each.to_bytes(8) for stamp, each in fingerprints.items()}
        if values:
            self._put((self._prefix + key, value) for key, value in values.items())

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _get(self, key: bytes) -> bytes | None:
        if not (self._connection or (self._file and self._file.exists())):
            return None
        key = self._prefix + key
        with self._given_up_on_failure():
            query = "SELECT value, checksum FROM cache WHERE key = ?"
            for value, checksum in self._connect().execute(query, (key,)).fetchall():
                if isinstance(value, bytes) and zlib.crc32(key + value) == checksum:
                    return value
        return None

    def _put(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        if self._file is None:
            return
        rows = [(key, value, zlib.crc32(key + value)) for key, value in pairs]
        with self._given_up_on_failure(), self._connect() as database:
            database.executemany("INSERT OR REPLACE INTO cache VALUES (?, ?, ?)", rows)
            oldest = "DELETE FROM cache WHERE rowid <= (SELECT max(rowid) FROM cache) - ?"
            database.execute(oldest, (MOST_ROWS,))

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            assert self._file is not None
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(self._file)
            self._connection.execute("PRAGMA synchronous = OFF")  # each row has a checksum
            self._connection.execute(
                "CREATE TABLE IF NOT EXISTS cache (key BLOB UNIQUE, value BLOB, checksum INTEGER)"
            )
        return self._connection

    @contextmanager
    def _given_up_on_failure(self) -> Iterator[None]:
        """Go on without the cache if the block fails. A damaged one is removed, to be made anew."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            file, self._file = self._file, None
            self.close()
            log.debug("Going on without %s: %s", file, error)
            if file and getattr(error, "sqlite_errorname", None) in _DAMAGE:
                with suppress(OSError):
                    file.unlink()
