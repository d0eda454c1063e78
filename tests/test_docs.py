"""The code in the docs runs, and does what they say."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from fecam_cli.settings import LEARNERS, METHODS
from tests.layouts import write_class_folders
from tests.material import ROOT, blobs, distances, pycil_log, pycil_resnet

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippet(page):
    return re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def run_snippet(page, **variables):
    exec(snippet(page), variables)
    return variables


@pytest.mark.parametrize("method", METHODS)
def test_the_h5py_recipe_reads_what_evaluate_uses(fecam, imported, method):
    fecam(f"fit --class-order natural --shots 3 --method {method} --tukey 0.5")
    expected, points = distances(fecam), np.sqrt(blobs()["X_test"].astype(float))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    for label in (0, 9):  # a full class and a small one
        read = run_snippet("formats.md", name=str(label))
        deltas = points - read["mean"]
        ours = np.vecdot(deltas @ read["inverse_covariance"], deltas)
        assert_allclose(ours, expected[:, label], rtol=1e-4)


@pytest.mark.slow
def test_the_onnx_recipe_gives_what_predict_gives_on_a_transparent_image(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    fecam("export model.onnx")
    image = Image.open(min((photos / "dog").iterdir())).resize((301, 200))
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    image.save("unknown.jpg", "PNG")
    read = run_snippet("photos.md")
    (best,) = fecam("predict unknown.jpg --top 1 --json").json[0]["top"]
    assert read["labels"][0] == best["label"]
    assert read["distances"].min() == pytest.approx(best["distance"], rel=1e-3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], target


def test_the_architecture_names_only_what_is_there():
    package, page = ROOT / "fecam_cli", (ROOT / "docs/architecture.md").read_text()
    walk = page.partition("## Six ideas")[2].partition("## Adding to it")[0]
    code = "\n".join(path.read_text() for path in package.rglob("*.py"))
    for file in re.findall(r"`([\w/]+\.py)`", walk):
        assert (ROOT / file).exists() or any(package.rglob(file)), file
    for name in re.findall(r"`((?:[A-Z]\w+\.)?\w+)`", walk):
        for part in name.split("."):
            assert re.search(rf"(def|class) {part}\b", code), name


@pytest.mark.slow
def test_the_python_program_does_what_the_readme_does(fecam, photos, graphs, capsys):
    import torch

    from tests.networks import tiny_hugging_face

    tiny_hugging_face("dinov2", "model")
    (photos / "fox").rename("more-photos")
    shutil.copytree(photos, "other-day")
    write_class_folders(Path("walls"), ["wall"], 2, size=24)
    shutil.copytree(photos, "my-data")
    for copy in ("photos/cat/7.jpg", "new.jpg"):
        Image.open(photos / "dog/000.png").save(copy)
    torch.save(pycil_resnet()[1], "0.pkl")
    Path("pycil.log").write_text(pycil_log())
    Path("mine.py").write_text(snippet("research.md"))
    names = {}
    small = 'Run("fecam-run", backbone="hf:model")'
    exec(snippet("python.md").replace('Run("fecam-run")', small), names)

    assert names["answer"].label == "dog"
    assert names["handed_over"].status().images == dict.fromkeys(names["run"].classes, 10) | {
        "dog": 11
    }
    assert [row.label for row in names["rows"]][-2:] == ["mine:Mine", "simplecil (CNN)"]
    assert "fit()" in capsys.readouterr().out.splitlines()
    assert Path("demo/report.html").exists()


def test_the_rivals_page_has_each_learners_own_settings():
    from fecam_cli.training.learner_settings import default_settings
    from fecam_cli.training.learners import learner_named

    page = (ROOT / "docs/rivals.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)`( \*)? \| .* \| (\d+) \|(.*)\|$", page, re.MULTILINE)
    assert {name for name, *_ in rows} == set(LEARNERS)
    for name, star, epochs, others in rows:
        kind = learner_named(name)
        stated = {key: float(value) for key, value in re.findall(r"`(\w+)` ([\d.]+)", others)}
        assert (stated | {"epochs": int(epochs)}).items() <= default_settings(kind).items()
        assert bool(star) == (kind.FIRST_TASK == "own")
