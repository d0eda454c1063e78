"""Headless Chromium."""

import os
import shutil
import subprocess
from contextlib import closing, contextmanager

from tests.material import unavailable

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--hide-scrollbars",
    "--allow-file-access-from-files",  # the probe reads its frames
    *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
]


def dump_dom(url, folder, *flags):
    """The page at a URL once its scripts have run. The browser's profile goes into `folder`."""
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("chromium is not on PATH")
    command = [program, *FLAGS, *flags, f"--user-data-dir={folder}/profile", "--dump-dom", url]
    return subprocess.check_output(command, encoding="utf-8", timeout=120)


@contextmanager
def chromium(*flags):
    """A browser that Playwright drives, with its own flags against background traffic."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("chromium is not on PATH")
    with sync_playwright() as playwright:
        arguments = ["--disable-gpu", "--disable-quic", *flags]
        with closing(
            playwright.chromium.launch(executable_path=program, args=arguments)
        ) as browser:
            yield browser
