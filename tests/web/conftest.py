from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from fecam_cli.web.teaching import app, jobs, workbench
from fecam_cli.web.teaching.actions import Actions
from tests.browser import chromium
from tests.serving import on_a_thread


@pytest.fixture(scope="module")
def browser():
    camera = ("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream")
    with chromium(*camera) as started:
        yield started


@pytest.fixture
def open_page(browser):
    """Opens an address in a new tab. No script may fail, and nothing may come from another host."""
    from playwright.sync_api import expect

    expect.set_options(timeout=20_000)
    faults, hosts = [], set()
    with closing(browser.new_context(viewport={"width": 1280, "height": 800})) as context:
        context.on("weberror", lambda event: faults.append(event.error))
        context.on("request", lambda request: hosts.add(request.url.split("/")[2].split(":")[0]))

        def opened(address):
            page = context.new_page()
            page.goto(address)
            return page

        yield opened
    assert (faults, hosts) == ([], {"127.0.0.1"})


@pytest.fixture
def teaching(fecam, network, monkeypatch):
    """Starts `teach` on a thread, with the token "secret". It looks for changes more often."""
    monkeypatch.setattr(jobs, "IDLE_SECONDS", 0.05)
    for name in ("LOOKS", "SCANS", "BOARDS"):
        monkeypatch.setattr(workbench, f"SECONDS_BETWEEN_{name}", 0.05)

    @contextmanager
    def started(folder="heap", **settings):
        bench = workbench.Workbench(
            Path("fecam-run"), folder and Path(folder), **network | settings
        )
        with closing(Actions(bench)) as actions, bench:
            application = app.create_app(bench, actions, "secret", ticket="once")
            with on_a_thread(application, "?token=secret") as server:
                yield server

    return started
