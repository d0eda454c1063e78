"""GPUs: those that are here, and others as torch would describe them."""

from pathlib import Path

import pytest
import timm
import torch

from fecam_cli import gpus
from fecam_cli.classifier.backend import Backend, scoring_backend
from fecam_cli.errors import UsageError, is_out_of_memory
from fecam_cli.features import architectures
from fecam_cli.features.hardware import Hardware, choose_hardware
from fecam_cli.settings import Settings
from fecam_cli.training.schedule import base_schedule
from fecam_cli.training.trainer import Batch, Trainer
from tests.material import ROOT, on_each_device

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


def precisions():
    """What torch would do with float32 in a GPU's convolutions and products, and in a CPU's."""
    backends = torch.backends
    switches = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul
    return [switch.fp32_precision for switch in switches]


@pytest.fixture
def careless_caller():
    """A program that lets torch cut float32 in its matrix products."""
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("convolutions", [None, "ieee", "tf32"])
def test_float32_on_a_gpu_turns_tf32_off_for_its_own_work_alone(careless_caller, convolutions):
    if convolutions:
        torch.backends.cudnn.conv.fp32_precision = convolutions
    before, hardware = precisions(), Hardware(torch.device("cuda"), torch.float32)
    first, second = hardware.exact(), hardware.exact()
    first.__enter__()
    with second:  # as on another thread, which ends later
        first.__exit__(None, None, None)
        assert precisions()[:2] == ["ieee", "ieee"]
    assert precisions() == before
    assert (torch.backends.fp32_precision, torch.get_float32_matmul_precision()) == (
        "none",
        "medium",
    )


@on_each_device
def test_networks_and_scoring_keep_float32_whole_whatever_the_caller_has_set(
    careless_caller, device
):
    images = torch.randn(8, 64, 16, 16, generator=torch.Generator().manual_seed(0)).to(device)

    def worst_error(_=None):
        assert precisions()[1 if device == "cuda" else 2] == "ieee"
        works = (lambda x: x.flatten(1) @ x.flatten(1).T, lambda x: torch.conv2d(x, x[..., :3, :3]))
        pairs = ((work(images), work(images.double())) for work in works)
        return max(float((found - exact).norm() / exact.norm()) for found, exact in pairs)

    before = precisions()
    with Hardware(torch.device(device), torch.float32).exact():
        assert worst_error() < 1e-5
    assert max(Backend(device).map(worst_error, [0], 16)) < 1e-5
    assert precisions() == before


@on_each_device
def test_a_full_device_is_known_by_its_error(device):
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**58, device=device)
    assert is_out_of_memory(refusal.value)
    assert is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"))


@on_each_device
def test_a_gpu_that_torch_can_use_is_noticed_without_torch(device, tmp_path, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(gpus, "DRIVERS", (tmp_path / "none", tmp_path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpus.is_present()


@on_each_device
def test_the_advice_for_offline_nodes_names_the_folder_of_torchs_own_downloads(
    device, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    assert Path(timm.models._hub.get_cache_dir()).is_relative_to(tmp_path)
    assert "`TORCH_HOME`" in (ROOT / "docs/cluster.md").read_text()


SMALL_WITH_BIASES = {
    "levit_128s": {"embed_dim": (16, 32), "depth": (1, 1), "num_heads": (1, 2)},
    "tiny_vit_5m_224": {"embed_dims": [8, 16], "depths": [1, 1], "num_heads": [1, 1]},
}


@on_each_device
@pytest.mark.parametrize("name", SMALL_WITH_BIASES)
def test_a_network_that_caches_its_attention_biases_tunes_them_at_each_step(device, name):
    torch.manual_seed(0)
    model = architectures.build(name, 64, **SMALL_WITH_BIASES[name])
    for parameter in model.parameters():
        parameter.data.normal_(0.1, 0.1)
    images = torch.randn(2, 3, 64, 64)
    architectures.checked_features(model, name, images)  # which fills the cache, as loading does
    settings = Settings(epochs=2, lr=0.1, weight_decay=0, batch_size=2, seed=0)
    hardware = Hardware(torch.device(device), torch.float32)
    trainer = Trainer(
        model, lambda b: model(b.images).mean(), base_schedule(settings, True), hardware
    )
    biases = [each for key, each in model.named_parameters() if "attention_biases" in key]
    for _ in range(2):
        trainer._step(trainer.loss, Batch(images.to(device), torch.zeros(2)))
        assert {each.grad is not None and bool(each.grad.any()) for each in biases} == {True}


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
