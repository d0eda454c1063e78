"""fecam as a process of its own, alone or under torchrun."""

import shlex
import socket
import subprocess
import sys

TORCHRUN = "-m torch.distributed.run --nnodes 1 --master-addr 127.0.0.1 --nproc-per-node 2"


def start(line, launcher="", prefix=(), program=("-m", "fecam_cli"), **options):
    command = [*prefix, sys.executable, *launcher.split(), *program, *shlex.split(line)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process, status=0):
    _, errors = process.communicate(timeout=240)
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return errors


def wait_for(process, text):
    assert any(text in line for line in process.stderr), f"it never said {text!r}"


def torchrun():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"{TORCHRUN} --master-port {probe.getsockname()[1]}"
