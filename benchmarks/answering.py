"""How soon `predict` answers for one photo, and how much of its rate the server keeps."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np

from benchmarks.inputs import RESNET, Inputs
from benchmarks.measuring import best_of, check, fecam, note

CLIENTS = 16


def _distances(rows: list) -> np.ndarray:
    return np.array([each["distance"] for row in rows for each in row["top"]])


def _served(port: int, photos: list[bytes]) -> float:
    """Images per second, with every client on a connection of its own."""

    def client(index: int) -> None:
        connection = HTTPConnection("127.0.0.1", port)
        for photo in photos[index::CLIENTS]:
            connection.request("POST", "/predict", photo)
            response = connection.getresponse()
            assert (response.status, b"label" in response.read()) == (200, True)

    began = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return len(photos) / (time.perf_counter() - began)


def _megabytes(process: subprocess.Popen) -> float:
    return (
        int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1e3
    )


def one_photo_and_many(inputs: Inputs) -> None:
    folder, run = inputs.images("clothing"), inputs.scratch("answering")
    photos = sorted((folder / "test").rglob("*.*"))
    fecam(f"add {folder / 'val'} --backbone {RESNET}", run)
    line = f"predict {photos[0]} --top 10 --json"
    os.environ["FECAM_GRAPH_DIR"] = "off"
    in_torch = fecam(line, run)
    os.environ["FECAM_GRAPH_DIR"] = str(inputs.scratch("graphs"))
    first, later = (
        fecam(line, run),
        min((fecam(line, run) for _ in range(3)), key=lambda t: t.seconds),
    )
    timm = best_of(3, lambda: subprocess.run([sys.executable, "-c", "import timm"], check=True))
    note(f"predict: {in_torch.seconds:.1f} s in torch, {first.seconds:.1f} s with making the graph")
    note(f"then {later.seconds:.2f} s; import timm: {timm:.2f} s")
    check("a second predict, against import timm", later.seconds / timm, most=1 / 3)
    error = np.abs(_distances(later.json) / _distances(in_torch.json) - 1).max()
    check("relative difference of its distances from torch's", error, most=1e-3)

    rate = len(photos) / (fecam(f"predict {folder / 'test'} --json", run).seconds - later.seconds)
    command = [sys.executable, "-m", "fecam_cli", "serve", "--port", "0", "--run-dir", run]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stderr.readline().rpartition(":")[2])
            bodies = [photo.read_bytes() for photo in photos]
            rounds = [(_served(port, bodies), _megabytes(server)) for _ in range(3)]
        finally:
            server.terminate()
    (_, early), *_, (_, late) = rounds
    served = float(np.median([each for each, _ in rounds]))
    note(f"{served:.1f} images/s served, {rate:.1f} by predict; {early:.0f} MB, then {late:.0f} MB")
    check(
        f"the server with {CLIENTS} clients, against predict on a folder", served / rate, least=0.8
    )
    check("its memory after three rounds, against one", late / early, most=1.05)
