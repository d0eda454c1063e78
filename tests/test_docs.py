"""The code in the docs runs, and does what they say."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from fecam_cli.settings import METHODS
from tests.material import ROOT, blobs, distances

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_snippet(page, **variables):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    exec(code, variables)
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
