"""The processes that torchrun starts for one training. Alone, each function does the obvious."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fecam_cli import machine
from fecam_cli.errors import UsageError
from fecam_cli.features.hardware import Hardware

# The first process may wait long for the run's lock. One that dies still ends the wait at once.
LOCK_TIMEOUT = timedelta(days=20)

Value = TypeVar("Value")

_waiting_groups: list[Any] = []  # the process group with that timeout, while there is one


@contextmanager
def process_group(hardware: Hardware) -> Iterator[None]:
    """Connect to torchrun's other processes for the length of the block, unless that is done."""
    if machine.world_size() == 1 or _waiting_groups:
        yield
        return
    on_gpus = hardware.is_cuda
    if on_gpus and machine.local_world_size() > 1 and hardware.device.index != machine.local_rank():
        raise UsageError(
            f"two training processes cannot share {hardware.device}",
            "leave out --device, and give torchrun no more processes per node than there are GPUs",
        )
    # Votes travel between the CPUs, so that taking one never waits for a GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo")
    _waiting_groups.append(dist.new_group(backend="gloo", timeout=LOCK_TIMEOUT))
    yield
    _waiting_groups.pop()
    dist.destroy_process_group()


def data_parallel(model: nn.Module, hardware: Hardware) -> nn.Module:
    """Return the model, with its gradients averaged over all processes.

    Each process keeps its own buffers, such as BatchNorm's statistics. The first one's are saved.
    """
    if machine.world_size() == 1:
        return model
    devices = [hardware.device.index] if hardware.is_cuda else None
    # Newer versions of torch rename `broadcast_buffers`, and older ones lack the new name.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return DistributedDataParallel(
            model, device_ids=devices, gradient_as_bucket_view=True, broadcast_buffers=False
        )


def from_first(value: Value) -> Value:
    """Return the first process's `value` in every process, however long that takes."""
    values = [value]
    if machine.world_size() > 1:
        dist.broadcast_object_list(values, group=_waiting_groups[-1])
    return values[0]


def copy_first(model: nn.Module) -> None:
    """Give every process the first one's buffers and parameters."""
    if machine.world_size() > 1:
        for tensor in model.state_dict().values():
            dense = tensor.contiguous()
            dist.broadcast(dense, 0)
            tensor.copy_(dense)


def wait_for_all() -> None:
    """Wait for the other processes, however long they take."""
    if machine.world_size() > 1:
        dist.all_reduce(torch.zeros(()), group=_waiting_groups[-1])


def all_max(value: int) -> int:
    """Return the highest value that any process gives. This also keeps the processes in step."""
    if machine.world_size() == 1:
        return value
    vote = torch.tensor(value)
    dist.all_reduce(vote, dist.ReduceOp.MAX)
    return int(vote)
