"""Published figures, from a CSV file with a line for each method and protocol."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from fecam_cli.data.text import read_text
from fecam_cli.errors import FecamError, some
from fecam_cli.report.results import Result, Spread

FIGURES = {"average": "average_accuracy", "last": "last_accuracy", "forgetting": "forgetting"}
COLUMNS = ("method", "protocol", *FIGURES, "exemplars", "source")
_OTHER_NAMES = {"avg": "average", "final": "last"}
_LAYOUT = f"start it with a line such as {','.join(COLUMNS)}"
_NUMBER = r"(-?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?)\s*%?"
_CELL = re.compile(rf"{_NUMBER}(?:\s*(?:±|\+/?-)\s*{_NUMBER})?")
_BLANKS = ("", "-", "--", "–", "—", "n/a", "na", "nan")


def _column(heading: str) -> str:
    """Return the column that a heading such as "Avg. accuracy (%)" means."""
    words = re.findall(r"\w+", heading.lower().replace("_", " "))
    name = " ".join(word for word in words if word not in ("acc", "accuracy"))
    return _OTHER_NAMES.get(name, name)


def _lines(path: Path) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the columns, and each later line with its number, at the separator that fits."""
    text = unicodedata.normalize("NFC", read_text(path))
    for separator in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise FecamError(f"{path} is not CSV ({error})", _LAYOUT) from None
        lines = [(n, cells) for n, cells in lines if any(cells) and not cells[0].startswith("#")]
        for place, (_, cells) in enumerate(lines):
            header = list(map(_column, cells))
            if "method" in header and FIGURES.keys() & set(header):
                return header, [line for line in lines[place + 1 :] if line[1] != cells]
    raise FecamError(f"{path} has no header that names the method and a figure", _LAYOUT)


def _figure(text: str, place: str) -> tuple[float | None, float | None]:
    """Return the value and any deviation in a cell such as "65.4 ± 0.3"."""
    if text.lower() in _BLANKS:
        return None, None
    found = _CELL.fullmatch(text)
    numbers = [float(each.replace(",", ".")) for each in found.groups() if each] if found else []
    if not numbers or abs(numbers[0]) > 100:
        raise FecamError(f"{place} has '{text}' for a figure", "write a percentage, such as 65.4")
    return numbers[0], numbers[1] if len(numbers) > 1 else None


def _count(text: str, place: str) -> int | None:
    """Return the number in a cell such as "2000" or "2,000"."""
    if text.lower() in _BLANKS:
        return None
    if not re.fullmatch(r"\d+(\.0)?|\d{1,3}([,.\s]\d{3})+", text):
        raise FecamError(f"{place} has '{text}' for the exemplars", "write their number in all")
    return int(re.sub(r"\D", "", text.removesuffix(".0")))


def _result(cells: dict[str, str], path: Path, number: int) -> Result:
    place = f"line {number} of {path}"
    pairs = {key: _figure(cells.get(name, ""), place) for name, key in FIGURES.items()}
    if not cells.get("method") or all(value is None for value, _ in pairs.values()):
        raise FecamError(f"{place} lacks the method or all its figures", "fill it in, or remove it")
    deviations = {key: deviation for key, (_, deviation) in pairs.items()}
    spread = Spread(seeds=[], backward_transfer=None, **deviations)  # type: ignore[arg-type]
    return Result(
        method=cells["method"],
        label=cells["method"],
        average_accuracy=pairs["average_accuracy"][0],
        last_accuracy=pairs["last_accuracy"][0],
        forgetting=pairs["forgetting"][0],
        backward_transfer=None,
        steps=[],
        spread=spread if any(each is not None for each in deviations.values()) else None,
        exemplars=_count(cells.get("exemplars", ""), place),
        protocol=cells.get("protocol", ""),
        quoted_from=cells.get("source") or path.name,
        sources=[str(path)],
    )


def read_published(path: Path) -> list[Result]:
    """Return a result for each line. Other columns than `COLUMNS` are passed over."""
    header, lines = _lines(path)
    if not lines:
        raise FecamError(f"{path} has no line under its header", "add one for each method")
    if twice := [name for name in COLUMNS if header.count(name) > 1]:
        raise FecamError(
            f"{path} has the column {some(twice)} twice", "keep one line for each protocol"
        )
    results: dict[tuple[str, str], Result] = {}
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise FecamError(
                f"line {number} of {path} has more cells than the header",
                "put a cell that holds a comma in double quotes",
            )
        result = _result(dict(zip(header, cells, strict=False)), path, number)
        if results.setdefault((result.label, result.protocol), result) is not result:
            raise FecamError(
                f"{path} has '{result.label}' twice for one protocol",
                "give the lines other names, or a column 'protocol'",
            )
    accuracies = [a for r in results.values() for a in (r.average_accuracy, r.last_accuracy) if a]
    if accuracies and max(accuracies) <= 1:
        raise FecamError(f"no accuracy in {path} is above 1", "write percentages, such as 65.4")
    return list(results.values())
