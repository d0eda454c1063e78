"""Headless Chromium."""

import os
import shutil
import subprocess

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
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("chromium is not on PATH")
    command = [chromium, *FLAGS, *flags, f"--user-data-dir={folder}/profile", "--dump-dom", url]
    return subprocess.check_output(command, encoding="utf-8", timeout=120)
