"""Runs that earlier releases left open and go on. See tests/formats/record_runs.py."""

import json
import shutil
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
import timm
from huggingface_hub import hf_hub_download
from PIL import Image

from tests.formats import record_runs
from tests.material import snapshot, stored, unavailable
from tests.serving import serving

pytestmark = pytest.mark.slow

GOOGLE_VIT = "google/vit-base-patch16-224-in21k"


def runs(*names):
    """Give a test each of these runs, named as RELEASE/RUN, for its `run`."""
    return pytest.mark.parametrize("run", names, indirect=True)


PHOTOS = ("0.1.0/photos", "0.2.0/photos")
OTHERS = ("0.2.0/dataset", "0.2.0/adapted", "0.2.0/frozen", "0.2.0/bundle")


class StoredRun:
    """Takes command lines, as the fixture `fecam` does. `steps` has each step's distances."""

    def __init__(self, fecam, name):
        self.fecam, self.path = fecam, Path(name)
        self.recorded = json.loads(Path("expected.json").read_text())[name]
        self.flags = self.recorded["flags"]
        self.steps = [pytest.approx(each, rel=1e-3) for each in self.recorded["distances"]]
        self.classes = classes_in(self.recorded["distances"][-1])

    def __call__(self, line, status=0):
        return self.fecam(f"{line} --run-dir {self.path}", status)

    def distances(self, other_run=None):
        line = f"predict queries --top 9 --json --device cpu --run-dir {other_run or self.path}"
        return record_runs.by_query_and_class(self.fecam(line).json)

    def images(self):
        return self("status --json").json["images"]


def classes_in(distances):
    return {key.split()[1] for key in distances}


@pytest.fixture
def run(request, fecam):
    release, name = request.param.split("/")
    with tarfile.open(record_runs.HERE / f"runs-{release}.tar.xz") as archive:
        archive.extractall(filter="data")
    if name in record_runs.BORROWED:
        record_runs.place_weights(name)
    return StoredRun(fecam, name)


@pytest.fixture(scope="module")
def googles_weights():
    try:
        hf_hub_download(GOOGLE_VIT, "model.safetensors")
    except Exception as error:  # the hub's client has no one kind of error
        unavailable(f"{GOOGLE_VIT} cannot be downloaded: {error}")


@runs(*PHOTOS, *OTHERS)
def test_a_run_gives_its_distances_and_its_status_and_is_not_changed_by_that(run):
    before = snapshot(run.path)
    assert run.distances() == run.steps[-1]
    assert set(run.images()) == run.classes
    assert snapshot(run.path) == before


@runs(*PHOTOS, *OTHERS)
def test_a_run_learns_a_class_and_undo_takes_that_back(run):
    (gnu,) = run("add --label gnu spare/gnu --json").json
    assert gnu["added"] == 2
    assert classes_in(run.distances()) == run.classes | {"gnu"}
    run("undo")
    assert run.distances() == run.steps[-1]


@runs(
    *PHOTOS,
    "0.2.0/dataset",
    "0.2.0/adapted",
    "0.2.0/frozen",
)
def test_the_flags_that_a_run_was_made_with_name_its_own_network(fecam, run):
    shutil.copytree(run.path, "plain")
    fecam("add --label gnu spare/gnu --run-dir plain")
    run(f"add --label gnu spare/gnu {run.flags}")
    assert run.distances() == pytest.approx(run.distances("plain"), rel=1e-3)


@runs(*PHOTOS, "0.2.0/dataset", "0.2.0/bundle")
def test_a_run_knows_its_photos_again(run):
    (fox,) = run("add --label fox spare/fox --json").json
    assert (fox["added"], fox["repeated"]) == (0, 2)
    assert run.distances() == run.steps[-1]


@runs("0.2.0/photos", "0.2.0/adapted", "0.2.0/frozen")
def test_undo_goes_back_through_every_stored_step_to_an_empty_run(run):
    run("add --label gnu spare/gnu")
    for expected in reversed(run.steps):
        run("undo")
        assert run.distances() == expected
    run("undo")
    assert not (run.path / "stats.h5").exists()
    assert not (run.path / "backbone.safetensors").exists()


@runs("0.2.0/photos")
def test_photos_can_be_removed_from_classes_that_were_renamed_or_combined(run):
    before = run.images()
    run("remove --label lion images/cat/0.png")
    run("remove --label bee images/bee/0.png")
    assert run.images() == before | {name: before[name] - 1 for name in ("lion", "bee")}


@runs(*PHOTOS)
def test_a_stored_run_and_a_new_one_on_its_network_combine_either_way(fecam, run):
    fecam(f"add --label gnu spare/gnu {run.flags} --no-draft --run-dir new")
    fecam(f"combine {run.path} --run-dir new")
    run("combine new")
    assert set(run.images()) == run.classes | {"gnu"}
    assert run.distances("new") == pytest.approx(run.distances(), rel=1e-3)


@runs("0.2.0/photos", "0.2.0/dataset", "0.2.0/adapted", "0.2.0/bundle")
def test_a_renamed_class_can_be_forgotten_for_good(run):
    run("forget lion")
    run("undo", status=1)
    assert classes_in(run.distances()) == run.classes - {"lion"}


@runs("0.2.0/dataset")
def test_undo_gives_a_data_sets_class_its_name_back_but_not_the_forgotten_one(run):
    for expected in reversed(run.steps[:-1]):
        run("undo")
        assert run.distances() == expected
    run("undo", status=1)
    run("run --force")
    assert run.distances() == run.steps[0]


@runs("0.2.0/dataset")
@pytest.mark.parametrize("features", ["kept", "deleted"])
def test_renamed_and_forgotten_classes_stay_so_when_the_stages_run_again(run, features):
    if features == "deleted":
        shutil.rmtree(run.path / "features")
    run("run")
    assert run.distances() == run.steps[-1]
    run("fit --force")
    assert run.distances() == run.steps[-1]
    assert b"dog" not in stored(run.path / "features/train.h5", "class_names")


@runs("0.2.0/bundle")
def test_a_bundle_answers_from_its_own_graph(run):
    shutil.rmtree("dataset")  # the run that it was made of
    assert run.distances() == run.steps[-1]
    (graph,) = run.path.glob("network-*.onnx")
    graph.unlink()
    run("predict queries", status=1)


@runs("0.2.0/bundle")
def test_a_bundle_can_be_bundled_again_and_served(run):
    run("bundle handed")
    with serving("--run-dir", "handed") as server:
        _, answer = server.ask("/predict", Path("queries/first.png").read_bytes())
    recorded = run.recorded["distances"][-1]
    expected = sorted(value for key, value in recorded.items() if key.startswith("first"))
    assert [each["distance"] for each in answer["top"]] == pytest.approx(expected[:3], rel=1e-3)


@runs("0.1.0/photos", "0.2.0/dataset", "0.2.0/adapted")
def test_a_new_bundle_of_a_run_gives_its_distances(run, graphs):
    run("bundle handed")
    shutil.rmtree(run.path)
    assert run.distances("handed") == run.steps[-1]


@runs("0.1.0/photos", "0.2.0/adapted")
def test_an_export_of_a_run_gives_its_distances(run):
    Image.open("queries/first.png").resize((32, 32)).save("large.png")
    assert run.distances() == run.steps[-1]
    top = run("predict large.png --top 9 --json --device cpu").json[0]["top"]
    run("export model.onnx")
    image = np.float32(Image.open("large.png")).transpose(2, 0, 1)[None] / 255
    (found,) = onnxruntime.InferenceSession("model.onnx").run(["distances"], {"images": image})
    assert sorted(found[0]) == pytest.approx([each["distance"] for each in top], rel=2e-3)


@runs("0.1.0/extracting", "0.2.0/extracting")
def test_an_unfinished_extraction_needs_only_its_missing_shard(run):
    assert run("status --json").json["stages"]["extract"]["state"] == "unfinished"
    run(f"extract {run.flags} --shard 1/2")
    run("fit")
    assert run.distances() == run.steps[-1]


@runs("0.2.0/training")
def test_an_unfinished_training_takes_only_the_steps_that_are_left(run):
    assert run("status --json").json["stages"]["train-base"]["state"] == "unfinished"
    steps = []
    with (
        record_runs.adapters_that_help(),
        record_runs.after_each_training_step(lambda: steps.append(1)),
    ):
        run(f"add training/images {run.flags}")
    assert len(steps) == run.recorded["steps left"]
    assert run.distances() == run.steps[-1]


@runs("0.1.0/vit-dataset", "0.2.0/vit-dataset")
def test_a_data_sets_run_on_googles_vit_is_current_and_goes_on(googles_weights, run):
    with record_runs.without_the_papers_weights():
        assert run("status --json").json["next"] is None
        before = snapshot(run.path / "features")
        assert GOOGLE_VIT in run(f"run {run.flags} --json").json["backbone"]
        assert snapshot(run.path / "features") == before
        assert run.distances() == run.steps[-1]
        run("add --label gnu spare/gnu")
    assert run.images()["gnu"] == 2


@runs("0.1.0/vit-photos", "0.2.0/vit-photos")
def test_a_run_on_googles_vit_keeps_it_whether_or_not_the_papers_can_be_had(googles_weights, run):
    create = timm.create_model

    def offer(name, pretrained=False, **options):
        """The hub has the paper's weights: here, random ones."""
        return create(name, **options)

    with record_runs.without_the_papers_weights():
        assert GOOGLE_VIT in json.dumps(run("status --json").json)
        run(f"add --label refused queries/first.png {run.flags}")
    with patch.object(timm, "create_model", offer):
        run(f"add --label offered queries/second.png {run.flags}")
        found = run.distances()
    # A class of one photo lies at that photo's features, if one network made both.
    assert [found["first refused"], found["second offered"]] == pytest.approx([0, 0], abs=1e-4)
    assert {key: found[key] for key in run.recorded["distances"][-1]} == run.steps[-1]
