"""The server of `teach`, as its page uses it."""

import errno
import io
import json
import os
import threading
import time
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from fecam_cli import Run, limits
from fecam_cli.run import writer
from tests.layouts import write_heap
from tests.material import files_with, snapshot
from tests.serving import form

CLASSES = ["ant", "bee", "cat"]


class Client:
    def __init__(self, server):
        self.server = server

    def ask(self, route, body=None, **headers):
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        return self.server.ask(f"/api/{route}?token=secret", body, **headers)

    def until(self, route, holds):
        """Ask, as the page does, until an answer holds."""
        deadline = time.monotonic() + 60
        while not holds(found := self.ask(route)[1]):
            assert time.monotonic() < deadline, found
            time.sleep(0.02)
        return found

    def board(self):
        """The board, once all photos are read and the classes are tested."""
        return self.until(
            "board", lambda b: b["is_reviewed"] and "unread" not in [g["kind"] for g in b["groups"]]
        )

    def ids(self, prefix):
        board = self.board()
        photos = [photo for each in board["groups"] + board["classes"] for photo in each["photos"]]
        return [photo_id for photo_id, name, *_ in photos if name.startswith(prefix)]

    def begin(self, action, **values):
        status, answer = self.ask(action, values)
        assert status == 200, answer
        return answer["job"]

    def outcome(self, job):
        ended = self.until("status", lambda s: job in [each["id"] for each in s["outcomes"]])
        return next(each for each in ended["outcomes"] if each["id"] == job)

    def teach(self, **classes):
        return self.outcome(self.begin("assign", classes=classes, none=[], remove=[]))


def sizes(board):
    return {each["name"]: len(each["photos"]) for each in board["classes"]}


def proposed(board):
    return {g["name"]: len(g["photos"]) for g in board["groups"] if g["kind"] == "class"}


@pytest.fixture
def heap(fecam):
    return write_heap(Path("heap"), CLASSES, 12)


@pytest.fixture
def client(heap, teaching):
    """Of a page on which eight ants and eight bees were taught."""
    with teaching() as server:
        client = Client(server)
        assert client.teach(ant=client.ids("ant")[:8], bee=client.ids("bee")[:8])["is_done"]
        yield client


@pytest.fixture
def gate(monkeypatch):
    """Holds back each writing of the classifier while it is cleared."""
    event, write = threading.Event(), writer.write_stats
    event.set()
    monkeypatch.setattr(writer, "write_stats", lambda *a: event.wait(60) and write(*a))
    yield event
    event.set()


def test_every_route_needs_the_token_and_the_pages_own_host_and_origin(client):
    server, photo, before = client.server, client.ids("cat")[0], snapshot("fecam-run")
    reading = ["status", "board", f"photos/{photo}", f"photos/{photo}/large", "sorted.zip"]
    writing = ["undo", "assign", "forget", "improve", "bundle", "photos", f"photos/{photo}/delete"]
    routes = [("/", None), *((f"/api/{each}", None) for each in [*reading, "classifier.zip"])]
    for route, body in routes + [(f"/api/{each}", b"{}") for each in writing]:
        for query in ("", "?token=", "?token=wrong", "?token=%C3%A9"):
            assert server.fetch(route + query, body)[0] == 403
        for header in ({"Host": "other.example"}, {"Origin": "http://127.0.0.1:1"}):
            assert server.fetch(route + "?token=secret", body, **header)[0] == 403
    assert [server.fetch("/?ticket=once")[0] for _ in range(2)] == [303, 403]
    assert snapshot("fecam-run") == before


def test_it_serves_only_its_photos_and_refuses_junk_with_the_cause(client, photos):
    for route in ("photos/..%2Ffecam-run%2Fstats.h5/large", "photos/heap%2Fant_0.png/small"):
        assert client.ask(route)[0] == 404
    assert client.server.fetch("/static/teach.html")[0] == 404
    (cat, *_), nothing = client.ids("cat"), {"none": [], "remove": []}
    for route, body, status, cause in [
        ("assign", b"junk", 400, "cannot be read"),
        ("assign", {"classes": {"x": [1]}} | nothing, 400, "Expected `str`"),
        ("assign", {"classes": {"x": [str(photos / "dog/000.png")]}} | nothing, 422, "is gone"),
        ("assign", {"classes": {" ": [cat]}} | nothing, 422, "give the class a name"),
        ("undo", {"force": True}, 400, "force"),
        ("forget", {"name": "gnu"}, 422, "no class 'gnu'"),
        ("photos", b"no photo", 422, "not in a known image format"),
        (f"photos/{cat}/delete", b"", 422, "added on this page"),
    ]:
        found, answer = client.ask(route, body)
        assert (found, cause in answer["error"]) == (status, True), answer


def test_proposals_follow_a_correction_before_it_is_saved_and_then_stay(client, gate):
    assert proposed(client.board()) == {"ant": 4, "bee": 4}
    cats = client.ids("cat")
    gate.clear()
    job = client.begin("assign", classes={"cat": cats[:8]}, none=[], remove=[])
    early = client.until("board", lambda board: "cat" in proposed(board))
    assert (sizes(early)["cat"], Run().classes) == (8, ["ant", "bee"])
    gate.set()
    assert client.outcome(job)["is_done"]
    assert (client.board()["groups"], Run().classes) == (early["groups"], CLASSES)


def test_a_change_that_cannot_be_saved_is_taken_back_and_reported(client, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "full")

    before = client.board()
    monkeypatch.setattr(writer, "write_stats", fail)
    outcome = client.teach(cat=client.ids("cat"))
    assert (outcome["is_done"], "free some space" in outcome["text"]) == (False, True)
    assert (sizes(client.board()), proposed(client.board())) == (sizes(before), proposed(before))


def test_two_tabs_that_disagree_leave_a_photo_in_the_later_class_alone(client):
    photo = client.ids("cat")[:1]
    jobs = [client.begin("assign", classes={n: photo}, none=[], remove=[]) for n in CLASSES[:2]]
    assert client.outcome(jobs[-1])["is_done"]
    assert Run().status().images == sizes(client.board()) == {"ant": 8, "bee": 9}


def test_a_stop_saves_what_was_asked_and_a_restart_embeds_nothing(heap, teaching, embedded, photos):
    with teaching() as server:
        client = Client(server)
        dog = client.ask("photos", **form((photos / "dog/000.png").read_bytes()))[1]["id"]
        client.until("board", lambda board: dog in str(board["groups"]))
        for name, ids in [("ant", client.ids("ant")), ("bee", client.ids("bee")), ("dog", [dog])]:
            client.begin("assign", classes={name: ids}, none=[], remove=[])
    with teaching() as server:
        assert sizes(Client(server).board()) == {"ant": 12, "bee": 12, "dog": 1}
    Run().sort(heap, "sorted")
    assert len(embedded) == len(set(embedded)) == 37


def test_it_follows_the_command_line_and_the_folder(fecam, client, heap, photos, tiny):
    fecam("add photos/dog --label dog")
    fecam("rename ant emmet")
    client.until("board", lambda board: sizes(board) == {"bee": 8, "dog": 10, "emmet": 8})
    for file in heap.glob("cat_*"):
        file.unlink()
    (heap / os.fsdecode(b"caf\xe9.jpg")).write_text("no photo")
    (heap / "notes.pdf").touch()
    (heap / "earlier").mkdir()
    (heap / "earlier/fecam-sort.csv").touch()
    board = client.until("board", lambda board: len(board["left_out"]) == 3)
    assert [name for name, _ in board["left_out"]] == ["caf\\udce9.jpg", "notes.pdf", "earlier"]
    assert not client.ids("cat")

    fecam("forget emmet bee dog")
    fecam(f"add photos {tiny.replace('32', '24')}")
    client.until("board", lambda board: proposed(board) == {"ant": 12, "bee": 12})
    crop = client.server.fetch(f"/api/photos/{client.ids('ant')[0]}/crop?token=secret")[1]
    assert Image.open(io.BytesIO(crop)).size == (24, 24)


def test_a_class_has_its_figures_and_its_suspects(client):
    client.teach(cat=client.ids("cat")[:3])
    client.teach(ant=client.ids("ant") + client.ids("bee_0"))
    ant, bee, cat = client.board()["classes"]
    assert ant["photos"][0][1:3] == ["bee_0.png", "bee"]
    assert (ant["tested"], ant["confused_with"], bee["accuracy"]) == (13, {"bee": 1}, 100)
    assert [each["needs_more"] for each in (ant, bee, cat)] == [False, False, True]


def test_a_photo_gets_the_answer_of_predict_and_its_nearest_taught_photos(client):
    details, (expected,) = (
        client.ask(f"photos/{client.ids('ant_3')[0]}")[1],
        Run().predict("heap/ant_3.png"),
    )
    assert details["answer"]["confidence"] == pytest.approx(expected.confidence, abs=1e-3)
    assert [each["label"] for each in details["nearest"]] == ["ant"] * 6


def test_an_upload_stays_in_the_run_until_it_is_deleted_or_forgotten(client, photos):
    dogs = [(photos / f"dog/00{k}.png").read_bytes() for k in range(2)]
    ids = [client.ask("photos", **form(each, name="../../x"))[1]["id"] for each in [*dogs, dogs[0]]]
    assert (ids[0] == ids[2], len(list(Path("fecam-run").glob("uploaded-photos/*/*")))) == (True, 2)
    client.until(f"photos/{ids[1]}", lambda details: details["is_read"])
    assert client.teach(dog=ids[:1])["is_done"]
    assert [client.ask(f"photos/{each}/delete", b"")[0] for each in ids[:2]] == [422, 200]
    assert [bool(files_with("fecam-run", each)) for each in dogs] == [True, False]
    assert client.outcome(client.begin("forget", name="dog"))["is_done"]
    assert not files_with("fecam-run", dogs[0], "dog")


def test_the_sorted_folders_are_as_the_board_has_them(fecam, client, heap, tiny):
    with zipfile.ZipFile(
        io.BytesIO(client.server.fetch("/api/sorted.zip?token=secret")[1])
    ) as file:
        file.extractall()
    assert sorted(snapshot(heap).values()) == sorted(
        path.read_bytes() for path in Path("sorted").glob("*/*")
    )
    added = fecam(f"add sorted --run-dir other {tiny} --json").json
    assert {each["label"]: each["total"] for each in added} == {"ant": 12, "bee": 12}


def test_a_network_that_cannot_be_loaded_is_shown_with_the_photos(heap, teaching):
    with teaching(checkpoint="gone.safetensors") as server:
        status = Client(server).until("status", lambda status: status["problem"])
        assert ("gone.safetensors" in status["problem"], status["unread"]) == (True, 36)


def test_the_command_refuses_what_is_no_folder_or_too_large(fecam, heap, monkeypatch):
    assert "not a folder" in fecam("teach heap/ant_0.png", status=1).err
    monkeypatch.setattr(limits, "MAX_PAGE_PHOTOS", 35)
    assert "fecam sort" in fecam("teach heap", status=1).err


def test_an_undo_after_a_failed_change_takes_back_no_earlier_one(client, gate):
    everything = client.ids("ant") + client.ids("bee")
    gate.clear()
    client.begin("assign", classes={"cat": client.ids("cat")[:1]}, none=[], remove=[])
    cats = [
        photo[0]
        for photo in client.until("board", lambda b: b["classes"][2:])["classes"][2]["photos"]
    ]
    failing = client.begin("assign", classes={}, none=[], remove=everything + cats)
    undoing = client.begin("undo")
    gate.set()
    assert [client.outcome(job)["is_done"] for job in (failing, undoing)] == [False, True]
    assert Run().classes == CLASSES


def test_a_class_whose_photos_are_gone_can_be_removed_and_brought_back(client, heap):
    for file in heap.glob("bee_*"):
        file.unlink()
    for action, values, names in [
        ("remove", {"name": "bee"}, ["ant"]),
        ("undo", {}, ["ant", "bee"]),
    ]:
        assert client.outcome(client.begin(action, **values))["is_done"]
        assert Run().classes == names


def test_a_packed_bundle_is_not_given_once_a_class_is_forgotten(fecam, client, graphs):
    assert client.outcome(client.begin("bundle"))["is_done"]
    fecam("forget bee")
    assert client.ask("classifier.zip")[0] == 422
