"""`Run`, as a Python program uses it."""

import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fecam_cli import FeCAM, FecamError, ImageClassifier, Run
from fecam_cli.command_settings import TAKES
from fecam_cli.features import backbones
from fecam_cli.wording import for_python
from tests.layouts import write_class_folders
from tests.material import blobs, snapshot, write_npz

CLASSES = ["ant", "bee", "cat", "dog", "eel", "fox"]


@pytest.fixture
def run(fecam, photos, network):
    """A run that has learned the photos."""
    run = Run(**network)
    run.add(photos)
    return run


@pytest.fixture
def loads(monkeypatch):
    """Has an entry for each network that is loaded."""
    calls, load = [], backbones.load_backbone
    monkeypatch.setattr(backbones, "load_backbone", lambda *a: calls.append(a) or load(*a))
    return calls


def test_every_command_but_the_two_servers_has_its_method():
    names = {"import": "import_features", "train-base": "train_base"}
    assert {c for c in TAKES if not hasattr(Run, names.get(c, c))} == {"serve", "teach"}


def test_each_edit_returns_what_it_did_and_prints_nothing(run, photos, network, capsys):
    other = Run("other", **network)
    assert other.add(photos / "cat/000.png", label="gnu").gained == {"gnu": 1}
    assert run.remove(photos / "cat/000.png", label="cat").gained == {"cat": -1}
    assert run.rename("cat", "lion").gained == {"cat": -9, "lion": 9}
    assert run.combine(other).classes[-1] == "gnu"
    undone = run.undo()
    assert "gnu" not in undone.classes
    assert run.status().redo == undone.description == run.redo().description
    assert run.forget(["ant", "gnu"]).classes == run.classes == ["bee", "lion", *CLASSES[3:]]
    assert not run.add(photos / "bee", label="bee")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("begun", [False, True], ids=["a new run", "a stored run"])
def test_twenty_adds_load_the_network_once(fecam, photos, tiny, network, loads, begun):
    if begun:
        fecam(f"add --label fox photos/fox {tiny}")
        loads.clear()
    model = ImageClassifier(**network)
    for file in [*(photos / "ant").iterdir(), *(photos / "bee").iterdir()]:
        assert model.add(file, label=file.parent.name)[0].added == 1
        assert model.predict(file)[0].label in model.classes
    model.remove(photos / "ant/000.png", label="ant")
    assert model.run.embed(photos / "ant").shape == (10, 96)
    assert model.run.evaluate(photos).per_class
    assert len(loads) == 1


def test_a_loaded_network_does_not_answer_for_the_one_that_replaced_it(fecam, photos, tiny):
    fecam(f"add photos {tiny}")
    run = Run()
    before = run.predict(photos / "cat/000.png")[0].top[0].distance
    fecam("undo")
    fecam(f"add photos {tiny.replace('32', '24')}")
    (expected,) = fecam("predict photos/cat/000.png --json").json
    after = run.predict(photos / "cat/000.png")[0].top[0].distance
    assert after == pytest.approx(expected["top"][0]["distance"], rel=1e-3) != before
    assert run.add(photos / "cat", label="cat").added[0].repeated == 10


def test_embed_gives_the_features_that_the_classifier_learned(run, photos):
    learned = FeCAM.load(run.path / "stats.h5").means_[2]
    assert run.embed(photos / "cat").mean(axis=0) == pytest.approx(learned, abs=1e-5)


def test_an_edit_block_is_one_step_that_others_see_only_at_its_end(run, photos):
    write_class_folders(Path("spare"), ["gnu"], 3, seed=1)
    before = (run.path / "stats.h5").read_bytes()
    with run.edit("the spring cleaning"), ThreadPoolExecutor(1) as elsewhere:
        run.rename("cat", "lion")
        run.add("spare/gnu", label="gnu")
        run.remove(photos / "cat/000.png", label="lion")
        assert run.predict(photos / "cat/001.png")[0].label == "lion"
        assert elsewhere.submit(run.predict, photos / "cat/001.png").result()[0].label == "cat"
        assert (run.path / "stats.h5").read_bytes() == before
    status = run.status()
    assert (status.undo, status.images["lion"], status.images["gnu"]) == (
        "the spring cleaning",
        9,
        3,
    )
    run.undo()
    assert (run.path / "stats.h5").read_bytes() == before
    assert run.redo().classes[-1] == "gnu"


def test_another_run_on_the_same_directory_joins_an_edit_block(run, photos):
    with run.edit():
        run.add(photos / "cat/000.png", label="gnu")
        ImageClassifier(run.path).add(photos / "dog/000.png", label="hen")
    assert run.classes == [*CLASSES, "gnu", "hen"]
    assert run.undo().gained == {"gnu": -1, "hen": -1}


def test_predict_each_takes_one_image_as_predict_does(run, photos):
    for image in ("photos/cat/000.png", photos / "cat/000.png", np.zeros((9, 9, 3), np.uint8)):
        assert list(run.predict_each(image)) == run.predict(image)


def test_a_path_may_begin_with_a_tilde():
    assert Run("~/fecam-run").path == Path.home() / "fecam-run"


def test_an_error_in_an_edit_block_leaves_the_run_as_it_was(run):
    def fail_half_way():
        with run.edit():
            run.rename("cat", "lion")
            Path("nowhere").read_text()

    before = snapshot(run.path)
    with pytest.raises(FileNotFoundError):
        fail_half_way()
    assert snapshot(run.path) == before


def test_an_edit_block_goes_on_after_an_error_that_it_catches(fecam, photos, network):
    run = Run(**network)
    run.run(dataset=photos, amp=False)
    with run.edit():
        run.rename("cat", "lion")
        for refused in (lambda: run.rename("cat", "tiger"), lambda: run.forget("dog"), run.fit):
            with pytest.raises(FecamError):
                refused()
        run.rename("dog", "wolf")
    run.fit(force=True, increment=2)
    assert sorted(run.classes) == ["ant", "bee", "eel", "fox", "lion", "wolf"]
    run.undo()
    run.fit(force=True, increment=2)
    assert sorted(run.classes) == CLASSES


def test_another_writer_waits_for_an_edit_block(run, caplog, monkeypatch):
    waiting = threading.Event()
    caplog.set_level(logging.INFO, "fecam_cli")
    watch = [lambda record: "Waiting" in record.getMessage() and waiting.set()]
    monkeypatch.setattr(caplog.handler, "filters", watch)
    with ThreadPoolExecutor(1) as elsewhere:
        with run.edit():
            run.rename("cat", "lion")
            renaming = elsewhere.submit(run.rename, "lion", "tiger")
            assert waiting.wait(60)
        assert "tiger" in renaming.result().classes


def test_progress_goes_to_the_callback(fecam, photos, network):
    reports = []
    Run(**network, on_progress=reports.append, batch_size=25).add(photos)
    reading = [(each.done, each.total, each.ended) for each in reports if each.job == "Reading"]
    assert reading == [
        (0, 60, False),
        (25, 60, False),
        (50, 60, False),
        (60, 60, False),
        (60, 60, True),
    ]


def test_a_run_stays_where_it_was_opened(run, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path / "photos")
    assert run.predict("cat/000.png")[0].label == "cat"


def test_settings_of_the_whole_run_are_not_refused_by_a_stage_that_has_no_use_for_them(
    fecam, photos, network
):
    run = Run(**network, dataset=photos, strictness=1.2, increment=3, method="ncm", amp=False)
    run.extract()
    run.fit()
    assert (run.evaluate().method, run.status().next) == ("ncm", None)
    with pytest.raises(FecamError, match=r"strictness=1\.2 would have no effect"):
        run.evaluate(strictness=1.2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda run: ImageClassifier(img_size=16).add("photos"), "`img_size` was 32, now 16"),
        (lambda run: run.rename("cat", "dog"), "add force=True"),
        (lambda run: run.add("photos/cat/000.png"), "`add('photos/cat/000.png', label='NAME')`"),
        (lambda run: run.add("photos", adapt=True), "adapt=True would have no effect"),
        (lambda run: run.add("photos", img_sise=3), "did you mean 'img_size'?"),
        (lambda run: run.fit(backbone="resnet18"), "`fit()` has no use for `backbone`"),
        (lambda run: run.fit(task=-1), "`task` is -1"),
        (lambda run: run.tune(), "`evaluate('FOLDER')`"),
        (lambda run: run.rename("cat", "dog", force="no"), "`force` must be True or False"),
        (lambda run: run.predict("photos", skip_broken="no"), "`skip_broken` must be true or"),
        (lambda run: list(run.predict_each(["photos"], top=0)), "`top` must be"),
        (lambda run: run.edit(7).__enter__(), "`description` must be text"),
        (lambda run: run.rename(3, "x"), "must be text, not 3"),
        (lambda run: run.remove("photos/cat", None), "not named: give `label`, or none=True"),
        (lambda run: run.forget([3]), "`classes` must be text"),
        (lambda run: run.export(None), "`file` must be a path"),
        (lambda run: run.add({"cat": ["photos/cat"]}), "dictionary"),
        (lambda run: run.fit(gamma1=np.ones(2)), "`gamma1` must be"),
        (lambda run: Run(rank=-1), "`rank` must be"),
        (lambda run: Run("empty").fit(), "run `extract()`"),
        (lambda run: Run("empty").predict("photos"), "`add()`"),
        (lambda run: FeCAM(tukey=0).fit([[0.0], [1.0]], [0, 1]), "tukey"),
    ],
)
def test_an_error_speaks_pythons_words(run, call, words):
    with pytest.raises(FecamError) as caught:
        call(run)
    error = caught.value
    assert words in str(error)
    assert not re.search(r"--[a-z]|`fecam ", str(error))
    assert str(error) == ": ".join(filter(None, [error.cause, error.remedy]))


def test_notes_and_advice_speak_pythons_words_too(fecam, caplog):
    run = Run()
    run.import_features(write_npz("x.npz", **blobs()))
    assert run.status().next == "fit()"
    run.fit(class_order="natural", seed=np.int64(3))
    assert "`seed` does not change these tasks" in caplog.text
    assert run.tune({"gamma1": [5]}).command.startswith("fit(force=True, gamma1=5")


def test_a_value_in_advice_has_the_type_of_its_setting():
    advice = "`fecam add --label 7 --gamma1 1e-05 'my photo.png'`"
    assert for_python(advice) == "`add('my photo.png', label='7', gamma1=1e-05)`"


def test_a_users_own_hyphens_are_not_taken_for_flags():
    text = "the classifier has no class '--force', and photos/--top does not exist"
    assert for_python(text) == text
