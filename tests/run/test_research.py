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


def test_a_checkpoint_parquet_and_an_idea_end_in_a_papers_tables(fecam, monkeypatch):
    monkeypatch.syspath_prepend("nowhere")  # which puts sys.path back afterwards
    for seed, (split, count) in enumerate({"train": 10, "test": 3}.items()):
        write_class_folders(Path("folders", split), "abcdef", count, seed=seed)
    pack(Path("folders"), Path("cifar"), "parquet")
    torch.save(pycil_resnet()[1], "0.pkl")
    Path("mine.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    log = pycil_log({"CNN": [90, 80, 70, 60]}, range(6), dataset="cifar", init_cls=3, increment=1)
    Path("pycil.log").write_text(log)

    for line, file in re.findall(r"^fecam (.*?)(?: > (.*))?$", PAGE, re.MULTILINE):
        Path(file or "out.txt").write_text(fecam(line).out)

    rows = {row["label"]: row for row in fecam("table fecam-run pycil.log --json").json}
    assert list(rows) == ["fecam", "ncm", "Medians", "simplecil (CNN)"]
    assert (rows["Medians"]["spread"]["seeds"], rows["Medians"]["last_accuracy"]) == (
        [1, 2, 3],
        100,
    )
    assert rows["simplecil (CNN)"]["average_accuracy"] == 75
    tables = Path("summary.tex").read_text() + Path("sessions.tex").read_text()
    assert r"\textbf{100.00 $\pm$ 0.00}" in tables
    assert "Output written" in compile_latex(tables)
    assert Path("figures/accuracy.pdf").exists()
