import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image

from fecam_cli import Run
from fecam_cli.limits import MAX_BODY_BYTES
from fecam_cli.web.server import create_app
from tests.material import snapshot
from tests.serving import form, on_a_thread, serving


@pytest.fixture
def server(fecam, photos, tiny):
    (photos / "fox").rename("fox")
    fecam(f"add photos {tiny}")
    with on_a_thread(create_app(Run(), ["proxy.example"])) as running:
        yield running


def test_a_body_or_a_form_gets_the_answer_of_predict_and_nothing_changes(fecam, server, photos):
    (expected,), before = fecam("predict photos/cat/000.png --json").json, snapshot("fecam-run")
    data = (photos / "cat/000.png").read_bytes()
    plain = {"body": data, "Content_Type": "application/x-www-form-urlencoded"}  # as curl sends it
    for request in (plain, form(data), {"body": iter([data[:9], data[9:]])}):
        status, answer = server.ask("/predict", **request)
        assert (status, answer.keys(), answer["label"]) == (200, {*expected, "version"}, "cat")
        assert answer["top"][2]["distance"] == pytest.approx(
            expected["top"][2]["distance"], rel=1e-3
        )
    assert len(server.ask("/predict?top=99", data)[1]["top"]) == 5
    assert server.ask("/classes") == (200, ["ant", "bee", "cat", "dog", "eel"])
    assert server.ask("/health") == (200, {"status": "ok", "classes": 5})
    assert snapshot("fecam-run") == before


def test_junk_gets_a_4xx_with_the_cause(server, photos):
    data, huge = (path := photos / "cat/000.png").read_bytes(), io.BytesIO()
    Image.new("1", (9000, 8000)).save(huge, "PNG")
    field = b'--edge\r\nContent-Disposition: form-data; name="top"\r\n\r\n5\r\n'
    cases = [
        ({"body": b""}, 400, "empty"),
        ({"body": data[:200]}, 400, "truncated"),
        ({"body": json.dumps({"path": str(path)}).encode()}, 400, "not in a known image format"),
        (form(), 400, "0 files"),
        (form(data, data), 400, "2 files"),
        (form(data) | {"body": b"junk"}, 400, "form"),
        (form(data) | {"Content_Type": "multipart/form-data"}, 400, "boundary"),
        ({"body": huge.getvalue()}, 413, "pixels"),
        ({"body": b"", "Content_Length": str(MAX_BODY_BYTES + 1)}, 413, "bytes"),
        ({"route": "/predict?top=0", "body": data}, 400, "top"),
        ({"route": "/predict?strictness=9", "body": data}, 400, "'strictness'"),
        ({"route": "/predict?top=1&top=2", "body": data}, 400, "more than once"),
        ({"route": "/classes?top=1"}, 400, "'top'"),
        (form(data) | {"body": field + form(data)["body"]}, 400, "'top'"),
        ({"route": "/static/..%2Fserver.py"}, 404, "Not Found"),
        ({"route": "/predict"}, 405, "Not Allowed"),
        ({"route": "/stats.h5"}, 404, "Not Found"),
    ]
    for request, expected, cause in cases:
        status, answer = server.ask(**{"route": "/predict"} | request)
        assert (status, cause in answer["error"]) == (expected, True), answer
    assert server.ask("/predict", data)[0] == 200


def test_a_body_of_no_stated_length_is_cut_off_at_the_limit(server, monkeypatch):
    monkeypatch.setattr("fecam_cli.web.messages.MAX_BODY_BYTES", 100)
    assert server.ask("/predict", iter([b"x" * 101]))[0] == 413


@pytest.mark.slow
def test_a_new_class_is_taken_up_without_dropping_a_request(fecam, server):
    data, done = Path("fox/000.png").read_bytes(), threading.Event()

    def client(_):
        statuses = set()
        while not done.is_set() or not statuses:
            statuses.add(server.ask("/predict", data)[0])
        return statuses

    with ThreadPoolExecutor(4) as pool:
        clients = pool.map(client, range(4))
        try:
            fecam("add --label fox fox")
            assert server.ask("/predict", data)[1]["label"] == "fox"
        finally:
            done.set()
    assert list(clients) == [{200}] * 4
    fecam("forget ant bee cat dog eel fox")
    assert server.ask("/health")[0] == server.ask("/predict", data)[0] == 503


def test_several_photos_get_an_answer_each_from_one_version(fecam, server, photos):
    ant, bee = ((photos / name / "000.png").read_bytes() for name in ("ant", "bee"))
    status, (first, broken, last) = server.ask("/predict-many?top=1", **form(ant, b"junk", bee))
    assert (status, first["label"], last["label"], set(broken)) == (
        200,
        "ant",
        "bee",
        {"path", "error"},
    )
    versions = [first["version"], last["version"], server.ask("/predict", ant)[1]["version"]]
    for change in ("add --none fox/000.png", "add --label fox fox"):
        fecam(change)
        versions.append(server.ask("/predict", ant)[1]["version"])
    assert [versions.index(each) for each in versions] == [0, 0, 0, 3, 4]
    assert server.ask("/predict-many", **form(*[b""] * 257))[0] == 400


def test_it_describes_its_routes_and_their_answers_in_openapi(server, photos):
    document, data = server.ask("/openapi.json")[1], (photos / "ant/000.png").read_bytes()
    for route, methods in document["paths"].items():
        assert server.ask(route, data if "post" in methods else None)[0] == 200
    schemas = document["components"]["schemas"]
    assert set(schemas["Answer"]["required"]) == set(server.ask("/predict", data)[1])
    assert set(schemas["Health"]["required"]) == set(server.ask("/health")[1])


def test_another_site_cannot_use_it_but_a_named_proxy_can(server, photos):
    data, own = (photos / "cat/000.png").read_bytes(), f"127.0.0.1:{server.port}"
    for headers in (
        {"Host": "other.example"},
        {"Host": "localhost.other.example"},
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ):
        status, answer = server.ask("/predict", data, Content_Type="text/plain", **headers)
        assert (status, "--allow-host" in answer["error"]) == (403, True)
        assert server.ask("/classes", **headers)[0] == 403
    for headers in (
        {"Origin": f"http://{own}"},
        {"Host": "localhost:9000", "Origin": "http://localhost:9000"},
        {"Host": "[::1]:9000"},
        {"Host": "Proxy.example", "Origin": "https://proxy.example"},
        {"Origin": "https://proxy.example"},
    ):
        assert server.ask("/predict", data, **headers)[0] == 200, headers


def begin_an_upload(port):
    client = socket.create_connection(("127.0.0.1", port))
    client.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\nx")
    return client


def test_slow_clients_hold_up_no_other(server, photos):
    with ExitStack() as slow:
        for _ in range(64):
            slow.enter_context(begin_an_upload(server.port))
        assert server.ask("/predict", (photos / "cat/000.png").read_bytes())[1]["label"] == "cat"


def test_the_command_stops_cleanly_during_an_upload_and_names_a_busy_port(
    fecam, photos, tiny, graphs
):
    assert "fecam add" in fecam("serve", status=1).err
    fecam(f"add photos {tiny}")
    fecam("predict photos/cat/000.png")
    with ExitStack() as slow, serving("--allow-host", "proxy.example") as server:
        slow.enter_context(begin_an_upload(server.port))
        assert server.ask("/health", Host="proxy.example")[0] == 200
        assert server.ask("/health", Host="other.example")[0] == 403
        assert "--port" in fecam(f"serve --port {server.port}", status=1).err
    assert server.process.returncode == 143
