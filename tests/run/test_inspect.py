import subprocess
import sys
from pathlib import Path

import pytest

from tests.layouts import write_class_folders


def test_it_shows_what_extract_then_reads(fecam, photos, tiny):
    found = fecam("inspect photos --test-fraction 0.3 --json").json
    assert (found["reader"], found["splits"]) == ("class folders", {"train": 42, "test": 18})
    assert found["counts"]["fox"] == {"train": 7, "test": 3}
    assert not Path("fecam-run").exists()
    assert found["summary"] in fecam(f"extract --dataset photos --test-fraction 0.3 {tiny}").err


def test_it_warns_of_missing_files_and_of_classes_that_a_split_lacks(fecam, photos):
    Path("l.csv").write_text(
        "photos/ant/000.png,a,train\nlost.png,b,train\nphotos/ant/001.png,a,test"
    )
    warnings = fecam("inspect l.csv").err
    assert "train lacks 1 file: 'lost.png'" in warnings
    assert "test has no image of 'b'" in warnings


def test_it_downloads_nothing(fecam):
    assert "fecam fetch --dataset cifar100" in fecam("inspect cifar100", status=1).err


@pytest.mark.slow
def test_it_loads_no_network(tmp_path):
    write_class_folders(tmp_path, "ab", 2)
    command = [sys.executable, "-X", "importtime", "-m", "fecam_cli", "inspect", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert " torch\n" not in done.stderr
