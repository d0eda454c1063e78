"""The copy of fecam in a bundle: one file that Python runs, and the packages that it needs."""

import zipfile
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

# Those of pyproject.toml that answering, serving, teaching and reports need, with the same floors.
REQUIREMENTS = (
    *("anyio>=4.4", "beautifulsoup4>=4.13", "filelock>=3.30", "h5py>=3.12.1", "jinja2>=3.1"),
    *("matplotlib>=3.9", "msgspec>=0.19", "natsort>=8.4", "numpy>=2.1", "onnxruntime>=1.23"),
    *("pillow>=11.3", "platformdirs>=4.2", "python-multipart>=0.0.20", "rich>=13.9"),
    *("safetensors>=0.5", "scipy>=1.14", "starlette>=0.47.2", "threadpoolctl>=3.5"),
    *("typer>=0.20", "uvicorn>=0.32", "bracex>=2.5", "pillow-heif>=1.0"),
)

_MAIN = """\
import os

from fecam_cli.cli.main import main

os.environ["FECAM_RUN_DIR"] = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
main()
"""


def _files_below(folder: Traversable, name: str) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(folder.iterdir(), key=lambda each: each.name):
        if entry.is_file():
            yield f"{name}/{entry.name}", entry.read_bytes()
        elif entry.name != "__pycache__":
            yield from _files_below(entry, f"{name}/{entry.name}")


def write_program(folder: Path) -> None:
    """Write `fecam.pyz`, whose run directory is the folder that it lies in, and its needs."""
    with zipfile.ZipFile(folder / "fecam.pyz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", _MAIN)
        for name, content in _files_below(files("fecam_cli"), "fecam_cli"):
            archive.writestr(name, content)
    (folder / "requirements.txt").write_text("".join(f"{each}\n" for each in REQUIREMENTS))
