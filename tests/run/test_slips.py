"""A slip in a name makes no second class, and replaces no file."""

from pathlib import Path

import pytest

from tests.graphs import write_convolution
from tests.material import snapshot


@pytest.mark.parametrize("label", ["cat/", "./cat/", "cat//", "cat\\", " cat "])
def test_a_label_as_a_shell_completes_it_is_the_class_of_that_name(fecam, photos, tiny, label):
    fecam(f"add --label '{label}' photos/cat/000.png {tiny}")
    fecam(f"add --label '{label}' photos/cat/001.png")
    assert fecam("status --json").json["images"] == {"cat": 2}
    fecam(f"rename '{label}' 'lion/'")
    assert fecam("status --json").json["classes"] == ["lion"]


def test_a_whole_path_as_the_label_of_a_known_class_is_refused(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    assert "'cat'" in fecam("add --label photos/cat/ photos/cat", status=2).err


@pytest.mark.slow
def test_export_replaces_a_file_only_by_force_and_never_a_file_of_a_run(fecam, photos):
    fecam(f"add photos {write_convolution()}")
    Path("model.onnx").write_text("mine")
    (graph := Path("fecam-run/network-0123456789abcdef.onnx")).write_text("a bundle's graph")
    before = snapshot(".")
    assert "--force" in fecam("export model.onnx", status=2).err
    fecam(f"export {graph} --force", status=2)
    assert snapshot(".") == before
    fecam("export model.onnx --force")
    assert Path("model.onnx").stat().st_size > 10_000


@pytest.mark.parametrize("label", ["catt", "more/cat"])
def test_a_new_class_with_nearly_a_known_name_is_pointed_out(fecam, photos, tiny, label):
    fecam(f"add photos {tiny}")
    assert "a new class, and not as 'cat'" in fecam(f"add --label {label} photos/dog").err
