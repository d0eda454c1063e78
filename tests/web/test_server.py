import html
import io
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import uvicorn
from PIL import Image
from starlette.responses import HTMLResponse

from fecam_cli import ImageClassifier, Run
from fecam_cli.limits import MAX_BODY_BYTES
from fecam_cli.web.server import create_app
from tests.browser import dump_dom
from tests.material import snapshot
from tests.serving import Server, serving

MARKUP = "<img src=x onerror=\"document.title='run'\">"


@pytest.fixture
def app(fecam, photos, tiny):
    (photos / "fox").rename("fox")
    fecam(f"add photos {tiny}")
    return create_app(Run())


@pytest.fixture
def server(app):
    """The application on a thread of this process, which has torch loaded already."""
    running = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        yield Server(None, listener.getsockname()[1])
        running.should_exit = True
        thread.join()


def form(*files):
    head = 'Content-Disposition: form-data; name="image"; filename="a.png"'
    parts = [f"--edge\r\n{head}\r\n\r\n".encode() + data + b"\r\n" for data in files]
    return {
        "body": b"".join(parts) + b"--edge--\r\n",
        "Content_Type": "multipart/form-data; boundary=edge",
    }


def test_a_body_or_a_form_gets_the_answer_of_predict_and_nothing_changes(fecam, server, photos):
    (expected,), before = fecam("predict photos/cat/000.png --json").json, snapshot("fecam-run")
    data = (photos / "cat/000.png").read_bytes()
    plain = {"body": data, "Content_Type": "application/x-www-form-urlencoded"}  # as curl sends it
    for request in (plain, form(data), {"body": iter([data[:9], data[9:]])}):
        status, answer = server.ask("/predict", **request)
        assert (status, answer.keys(), answer["label"]) == (200, expected.keys(), "cat")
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
        ({"route": "/predict"}, 405, "Not Allowed"),
        ({"route": "/stats.h5"}, 404, "Not Found"),
    ]
    for request, expected, cause in cases:
        status, answer = server.ask(**{"route": "/predict"} | request)
        assert (status, cause in answer["error"]) == (expected, True), answer
    assert server.ask("/predict", data)[0] == 200


def test_a_body_of_no_stated_length_is_cut_off_at_the_limit(server, monkeypatch):
    monkeypatch.setattr("fecam_cli.web.server.MAX_BODY_BYTES", 100)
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


@pytest.mark.slow
def test_a_dropped_photo_is_named_on_the_page_and_names_stay_text(fecam, app, server, tmp_path):
    data = list(Path("fox/000.png").read_bytes())
    ImageClassifier().add("fox", label=MARKUP)
    probe = f"""<iframe src="/"></iframe><script>
    onload = async () => {{
      const frame = frames[0], page = frame.document, dataTransfer = new DataTransfer();
      dataTransfer.items.add(new File([new Uint8Array({data})], "a.png"));
      frame.dispatchEvent(new DragEvent("drop", {{dataTransfer}}));
      while (!page.querySelector("td")) await new Promise((done) => setTimeout(done, 20));
      const texts = (query) => [...page.querySelectorAll(query)].map((each) => each.textContent);
      document.body.textContent = JSON.stringify(
        [texts("h2"), texts("td bdi"), texts("#classes bdi"), page.images.length, page.title]);
    }};
    </script>"""
    app.add_route("/probe", lambda _: HTMLResponse(probe))
    dom = dump_dom(f"http://127.0.0.1:{server.port}/probe", tmp_path, "--virtual-time-budget=20000")
    verdict, top, classes, images, title = json.loads(
        html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1])
    )
    assert (verdict, top[0], len(top), classes[-1]) == ([MARKUP], MARKUP, 3, MARKUP)
    assert (images, title) == (1, "fecam")


def test_the_command_stops_on_a_signal_and_names_a_busy_port(fecam, photos, tiny, graphs):
    assert "fecam add" in fecam("serve", status=1).err
    fecam(f"add photos {tiny}")
    fecam("predict photos/cat/000.png")
    with serving() as server:
        assert server.ask("/health")[0] == 200
        assert "--port" in fecam(f"serve --port {server.port}", status=1).err
    assert server.process.returncode == 143
