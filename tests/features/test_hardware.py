"""GPUs that are not here, as torch would describe them."""

import pytest
import torch

from fecam_cli import gpus
from fecam_cli.classifier.backend import scoring_backend
from fecam_cli.errors import UsageError, is_out_of_memory
from fecam_cli.features.hardware import Hardware, choose_hardware
from fecam_cli.settings import Settings

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "compute_120"]


@pytest.fixture
def gpu(monkeypatch):
    def install(capability, built=CUDA_13):
        answers = {
            "is_available": True,
            "device_count": 1,
            "get_device_capability": capability,
            "get_arch_list": built,
            "get_device_name": "Tesla",
            "set_device": None,
            "is_bf16_supported": capability >= (8, 0),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return install


@pytest.mark.parametrize("capability", [(6, 0), (7, 0), (11, 0)])
def test_a_gpu_that_torch_has_no_kernels_for_is_not_used(gpu, caplog, capability):
    gpu(capability)
    assert choose_hardware(Settings()).device.type == "cpu"
    assert "no kernels for the Tesla" in caplog.text
    with pytest.raises(UsageError, match=r"CUDA 12\.6.*--device cpu"):
        choose_hardware(Settings(device="cuda"))
    with pytest.raises(UsageError, match="no kernels"):
        scoring_backend("cuda:0", 1, 1, 1)


@pytest.mark.parametrize(
    ("capability", "built", "expected"),
    [
        ((7, 5), CUDA_13, "cuda:0 in float16"),
        ((8, 9), CUDA_13, "cuda:0 in bfloat16"),
        ((13, 0), CUDA_13, "cuda:0 in bfloat16"),
        ((6, 1), ["sm_60", "sm_70"], "cuda:0 in float32"),
        ((9, 4), ["gfx942"], "cuda:0 in bfloat16"),
    ],
)
def test_a_gpu_with_kernels_takes_the_precision_that_suits_it(gpu, capability, built, expected):
    gpu(capability, built)
    assert str(choose_hardware(Settings())) == expected


def test_float32_on_a_gpu_turns_tf32_off_for_its_own_work_alone():
    with Hardware(torch.device("cuda"), torch.float32).exact():
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32


def test_mps_gets_no_channels_last_tensors():
    assert Hardware(torch.device("mps"), torch.float32).memory_format == torch.contiguous_format


@pytest.mark.parametrize(("capability", "begun"), [((7, 5), "bfloat16"), ((8, 0), "float16")])
def test_a_shard_takes_the_precision_of_its_job_and_says_if_that_is_slow(
    gpu, caplog, capability, begun
):
    gpu(capability)
    assert choose_hardware(Settings(), begun).precision == begun
    assert ("slow" in caplog.text) == (begun == "bfloat16")


def test_a_driver_is_noticed_unless_all_gpus_are_hidden(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "DRIVERS", ())
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not gpus.is_present()
    (tmp_path / "System32").mkdir()
    (tmp_path / "System32/nvcuda.dll").touch()
    assert gpus.is_present()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not gpus.is_present()


def test_a_failed_allocation_in_cublas_is_a_full_gpu():
    assert is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"))
