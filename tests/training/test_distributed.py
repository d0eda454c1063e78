import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from fecam_cli.errors import UsageError
from fecam_cli.features.hardware import Hardware
from fecam_cli.settings import LEARNERS
from fecam_cli.training import distributed
from tests.processes import start, torchrun


def test_two_training_processes_on_one_gpu_are_refused(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    first = Hardware(torch.device("cuda:0"), torch.float32)
    with pytest.raises(UsageError, match="cannot share cuda:0"), distributed.process_group(first):
        pass


WAITING = """
import datetime, os, sys
import torch
from fecam_cli.features.hardware import Hardware
from fecam_cli.training import distributed

torch.distributed.distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=3)
child = os.fork()
os.environ.update(RANK=str(int(not child)), LOCAL_RANK="0", WORLD_SIZE="2")
with distributed.process_group(Hardware(torch.device("cpu"), torch.float32)):
    # The first process stays away, as if it waited for the run's lock, until the usual timeout
    # has struck twice: in groups where the other process never answers.
    for group in [torch.distributed.new_group(backend="gloo") for _ in range(2)]:
        if child:
            try:
                torch.distributed.all_reduce(torch.zeros(()), group=group)
            except RuntimeError as error:
                print(error)
    distributed.wait_for_all()
    assert distributed.all_max(int(not child)) == 1
sys.exit(child and os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.slow
def test_a_wait_for_the_lock_may_outlast_gloos_usual_timeout():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    command = [sys.executable, "-c", WAITING]
    done = subprocess.run(command, env=os.environ | address, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Timed out") == 2


@pytest.mark.slow
def test_learners_with_and_without_exemplars_run_under_torchrun(fecam, row_of):
    rows = ",".join(["fecam", *map(row_of, LEARNERS)])
    line = f"compare --methods '{rows}' --memory 12 --seeds 1 --json"
    process = start(line, torchrun())
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    results = {result["label"]: result for result in json.loads(out)}
    assert list(results) == ["fecam", *LEARNERS]
    assert (results["lwf"]["exemplars"], results["icarl"]["exemplars"]) == (0, 12)
    assert results["icarl"]["last_accuracy"] > 80
    assert "Warning" not in errors
    assert errors.count("Training icarl on task 2") == 1
    assert fecam(line).json == list(results.values())  # one process finds the same rows
