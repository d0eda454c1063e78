"""The page on one's own research, typed as it stands."""

import re
from pathlib import Path

import pytest
import torch

from benchmarks.packing import pack
from tests.layouts import write_class_folders
from tests.material import ROOT, compile_latex, pycil_log, pycil_resnet

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/research.md").read_text()


def test_a_variant_of_fecam_ends_in_a_compiled_table_of_two_protocols(fecam, monkeypatch):
    monkeypatch.syspath_prepend("nowhere")  # which puts sys.path back afterwards
    for seed, (split, count) in enumerate({"train": 6, "test": 2}.items()):
        write_class_folders(Path("folders", split), "abcdefghij", count, size=8, seed=seed)
    pack(Path("folders"), Path("cifar"), "parquet")
    torch.save(pycil_resnet()[1], "0.pkl")
    Path("pycil.log").write_text(pycil_log())
    files = re.findall(r"```(?:python|csv)\n(.*?)```", PAGE, re.DOTALL)
    for name, text in zip(("mine.py", "published.csv", "medians.py"), files, strict=True):
        Path(name).write_text(text)

    for line, file in re.findall(r"^fecam (.*?)(?: > (.*))?$", PAGE, re.MULTILINE):
        short = line.replace("resnet32", "resnet8 --epochs 1 --augment crop").replace(
            "1,2,3", "1,2"
        )
        Path(file or "out.txt").write_text(fecam(short).out)

    summary = Path("summary.tex").read_text()
    rows = re.findall(r"^ +(\S+) +& (?:trained|frozen|--) ", summary, re.MULTILINE)
    assert rows == ["LwF", "iCaRL", r"DER$^\dagger$", "FeCAM", r"Ours$_\alpha$"]
    assert r"\multicolumn{2}{c}{Warm} & \multicolumn{2}{c}{Cold}" in summary
    assert summary.count(r"$\pm$") == 4 * 4 + 1  # and one in the note
    assert "Output written" in compile_latex(summary + Path("sessions.tex").read_text())
    assert Path("figures/accuracy.pdf").exists()
    assert "medians:Medians" in Path("out.txt").read_text()
