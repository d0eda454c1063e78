"""`serve` and `teach` on the loopback interface, as a process or a thread, and a client."""

import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

import uvicorn

FECAM = [sys.executable, "-m", "fecam_cli"]


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    address: str = ""  # of its page

    def fetch(self, route, body=None, **headers):
        """The status and the bytes of the answer to a GET, or with a body to a POST."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        try:
            connection.request("GET" if body is None else "POST", route, body, headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def ask(self, route, body=None, **headers):
        """The same for an answer in JSON."""
        status, content = self.fetch(route, body, **headers)
        return status, json.loads(content)


@contextmanager
def serving(*flags, command=FECAM, name="serve"):
    line = [*command, name, "--port", "0", *flags]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        try:
            notes = ""
            while not (found := re.search(r"http://127\.0\.0\.1:(\d+)\S*", notes)):
                notes += (note := process.stderr.readline())
                assert note, notes
            yield Server(process, int(found[1]), found[0])
        finally:
            process.terminate()
            notes = process.communicate(timeout=30)[1]
    assert not re.search("Traceback|ERROR", notes), notes


@contextmanager
def on_a_thread(app, query=""):
    """An application on a thread of this process, which has torch loaded already."""
    running = uvicorn.Server(uvicorn.Config(app, log_level="error", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (thread := threading.Thread(target=running.run, args=([listener],))).start()
        port = listener.getsockname()[1]
        try:
            yield Server(None, port, f"http://127.0.0.1:{port}/{query}")
        finally:
            running.should_exit = True
            thread.join()


def form(*files, name="a.png"):
    """The body and the header of a form with these files."""
    head = f'Content-Disposition: form-data; name="image"; filename="{name}"'
    parts = [f"--edge\r\n{head}\r\n\r\n".encode() + data + b"\r\n" for data in files]
    return {
        "body": b"".join(parts) + b"--edge--\r\n",
        "Content_Type": "multipart/form-data; boundary=edge",
    }
