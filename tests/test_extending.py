"""A method, a baseline and an input format each take one new file and one line, as the docs say."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.material import ROOT

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/architecture.md").read_text()
EXAMPLES = dict(re.findall(r"`(\S+\.py)`[^`]*```python\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture
def extended(fecam):
    """Adds the docs' example to a copy of the package, and runs a command with that copy."""
    shutil.copytree(ROOT / "fecam_cli", "fecam_cli")

    def run(file, table, opening, entry, line):
        Path("fecam_cli", file).write_text(EXAMPLES[file])
        path = Path("fecam_cli", table)
        path.write_text(path.read_text().replace(opening, f'{opening}"{entry}", ', 1))
        command = [sys.executable, "-m", "fecam_cli", *line.split(), "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_a_method(extended, imported):
    line = "run --method spherical"
    result = extended(
        "classifier/methods/spherical.py", "settings.py", "METHODS = (", "spherical", line
    )
    assert (result["method"], result["last_accuracy"] > 80) == ("spherical", True)


def test_a_baseline(extended, imported):
    file, line = "evaluation/baselines/cosine.py", "compare --methods cosine"
    (result,) = extended(file, "settings.py", "BASELINES = (", "cosine", line)
    assert (result["method"], result["last_accuracy"] > 80) == ("cosine", True)


def test_an_input_format(extended, photos, tiny):
    labels = {str(file): file.parent.name for file in photos.glob("*/*")}
    Path("all.json").write_text(json.dumps(labels))
    file, line = "data/readers/json_labels.py", f"run --dataset all.json {tiny}"
    result = extended(file, "data/readers/__init__.py", "READERS = (", "json_labels", line)
    assert result["steps"][-1]["classes"] == 6
