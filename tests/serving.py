"""`fecam serve` as a process on the loopback interface, and a client for it."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

FECAM = [sys.executable, "-m", "fecam_cli"]


class Server(NamedTuple):
    process: subprocess.Popen
    port: int

    def ask(self, route, body=None, **headers):
        """The status and the JSON of the answer to a GET, or with a body to a POST."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        try:
            connection.request("GET" if body is None else "POST", route, body, headers)
            response = connection.getresponse()
            return response.status, json.loads(response.read())
        finally:
            connection.close()


@contextmanager
def serving(*flags, command=FECAM):
    line = [*command, "serve", "--port", "0", *flags]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            notes = ""
            while not (found := re.search(r"http://127\.0\.0\.1:(\d+)", notes)):
                notes += (note := process.stderr.readline())
                assert note, notes
            yield Server(process, int(found[1]))
        finally:
            process.terminate()
            notes = process.communicate(timeout=30)[1]
    assert "Traceback" not in notes
