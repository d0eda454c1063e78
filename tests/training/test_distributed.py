import pytest
import torch

from fecam_cli.errors import UsageError
from fecam_cli.features.hardware import Hardware
from fecam_cli.training import distributed


def test_two_training_processes_on_one_gpu_are_refused(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    first = Hardware(torch.device("cuda:0"), torch.float32)
    with pytest.raises(UsageError, match="cannot share cuda:0"), distributed.process_group(first):
        pass
