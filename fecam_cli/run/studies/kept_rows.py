"""The finished rows of a run's comparisons. Each is a file, so that jobs can work side by side."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from fecam_cli.records import digest
from fecam_cli.report.results import Result
from fecam_cli.run.directory import RunDirectory
from fecam_cli.run.outputs import to_json
from fecam_cli.store.files import write_file

log = logging.getLogger(__name__)

_PLACES = ("preset", "features", "data_dir")  # settings that make no row another experiment


@dataclass(frozen=True, kw_only=True)
class KeptRow:
    stamp: str  # a digest of the inputs and the code. A row with another one is outdated
    place: int  # in the order in which the rows were first made
    result: Result


def row_name(study: str, fields: Mapping[str, Any]) -> str:
    """Return the name of the experiment whose result has these fields."""
    settings = {key: value for key, value in fields["settings"].items() if key not in _PLACES}
    return f"{study}-{digest(fields['dataset'], fields['backbone'], settings)}"


class KeptRows:
    """The rows of one command, which is `compare` or `ablate`."""

    def __init__(self, directory: RunDirectory, study: str) -> None:
        self.folder, self.study = directory.rows, study
        self.last_results = directory.root / f"{study}.json"
        self._kept_now: set[str] = set()

    def _files(self) -> list[Path]:
        return list(self.folder.glob(f"{self.study}-*.json"))

    def _read(self, file: Path) -> KeptRow | None:
        try:
            return msgspec.json.decode(file.read_bytes(), type=KeptRow)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            log.warning("passing over the damaged row %s", file)
            return None

    def get(self, name: str, stamp: str) -> Result | None:
        """Return the result of this experiment, if it is finished and not outdated."""
        row = self._read(self.folder / f"{name}.json")
        return row.result if row and row.stamp == stamp else None

    def results(self) -> list[Result]:
        """Return the result of every row, in the order in which they were made."""
        rows = sorted(filter(None, map(self._read, self._files())), key=lambda row: row.place)
        return [row.result for row in rows]

    def keep(self, name: str, stamp: str, result: Result) -> None:
        """Write a row. The caller holds the run's lock.

        Where one command asks for an experiment under two labels, the first one stays.
        """
        if name in self._kept_now:
            return
        self._kept_now.add(name)
        if not self._files():
            self._keep_last_results()
        before = self.get(name, stamp)
        self._write(name, stamp, result)
        if before is None or before.label != result.label:
            self._relabel_other_seeds(result)

    def _relabel_other_seeds(self, result: Result) -> None:
        """Give the same experiment's other seeds this result's label, so that they stay one row."""

        def experiment(each: Result) -> str:
            return row_name(self.study, vars(each) | {"settings": each.settings | {"seed": None}})

        wanted = experiment(result)
        for file in self._files():
            row = self._read(file)
            if row and row.result.label != result.label and experiment(row.result) == wanted:
                self._write(file.stem, row.stamp, replace(row.result, label=result.label))

    def _write(self, name: str, stamp: str, result: Result) -> None:
        file = self.folder / f"{name}.json"
        before = self._read(file)
        place = before.place if before else len(self._files())
        row = KeptRow(stamp=stamp, place=place, result=result)
        if row != before:
            write_file(file, to_json(row))

    def _keep_last_results(self) -> None:
        """Make rows of the results that an earlier release has left, before they are replaced."""
        with suppress(OSError, msgspec.DecodeError):
            for row in msgspec.json.decode(self.last_results.read_bytes(), type=list[Result]):
                for result in row.runs:
                    self._write(row_name(self.study, vars(result)), "", result)
