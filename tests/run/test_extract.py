import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fecam_cli.features import extraction
from tests.layouts import write_class_folders
from tests.material import contents, snapshot, stored

pytestmark = pytest.mark.slow

TRAIN, TEST = "fecam-run/features/train.h5", "fecam-run/features/test.h5"


@pytest.fixture
def extract(fecam, photos, tiny):
    return lambda flags="", status=0: fecam(f"extract --dataset photos {tiny} {flags}", status)


def test_the_store_keeps_labels_names_and_ids(extract):
    extract()
    names = stored(TRAIN, "class_names")
    assert stored(TRAIN, "features").shape == (48, 96)
    assert [name.split(b"/")[0] for name in stored(TEST, "ids")] == list(
        names[stored(TEST, "labels")]
    )


def test_workers_do_not_change_the_rows(extract):
    extract("-j 0 --run-dir alone")
    extract("-j 3")
    assert contents(TRAIN) == contents("alone/features/train.h5")


def test_a_current_store_is_left_alone_even_without_its_images(fecam, extract, photos):
    extract()
    before = snapshot("fecam-run")
    assert "is current" in fecam("extract").err
    shutil.move(photos, "moved")
    assert "is current" in fecam("extract --dataset moved").err
    assert "no longer there" in fecam("extract").err
    assert snapshot("fecam-run") == before
    assert fecam("run --json").json["last_accuracy"] > 80


@pytest.mark.parametrize("flags", ["--img-size 48", "--pixel-norm none", "--amp", "--split-seed 1"])
def test_features_made_in_another_way_never_mix(fecam, extract, flags):
    extract()
    fecam("fit")
    assert flags.split()[0] in extract(flags, status=1).err
    fecam(f"extract --force {flags}")
    assert "other features" in fecam("evaluate", status=1).err


def test_other_weights_of_equal_width_are_refused(fecam, extract, tiny_weights):
    from safetensors.numpy import load_file, save_file

    extract()
    fecam("fit")
    save_file(
        {name: np.asarray(2 * value) for name, value in load_file(tiny_weights).items()},
        "other.safetensors",
    )
    assert "--force" in extract("--checkpoint other.safetensors", status=1).err
    extract("--checkpoint other.safetensors --force")
    assert "other features" in fecam("evaluate", status=1).err
    assert "--force" in fecam("fit", status=1).err


def test_splits_of_two_stores_are_refused(fecam, extract):
    extract()
    extract("--pixel-norm none --run-dir other")
    shutil.copy("other/features/test.h5", TEST)
    assert "do not belong together" in fecam("fit", status=1).err


def test_images_added_removed_or_changed_are_noticed(fecam, extract, photos):
    extract()
    fecam("run")
    first, second, third = sorted((photos / "cat").iterdir())[:3]
    shutil.copy(first, photos / "cat/new.png")
    second.unlink()
    os.utime(third, ns=(1, 1))
    status = fecam("status --json").json
    assert "1 added, 1 removed" in status["stages"]["extract"]["detail"]
    assert status["next"] == "fecam extract"
    assert "fitting anew" in fecam("run").err
    os.utime(third, ns=(2, 2))
    assert "(1 changed)" in fecam("extract").err


def test_a_broken_image_stops_the_job_unless_it_is_skipped(fecam, extract, photos):
    (photos / "dog/torn.jpg").write_bytes(b"\xff\xd8 no more")
    error = extract("-b 4", status=1).err
    assert "torn.jpg" in error
    assert "--skip-broken" in error
    notes = extract("--skip-broken").err
    assert "Resuming" in notes
    assert "skipped 1 broken image" in notes
    assert "torn.jpg" in notes
    assert len(stored(TRAIN, "labels")) + len(stored(TEST, "labels")) == 60
    assert "is current" in fecam("extract").err


def test_shards_in_any_order_make_the_store_of_one_process(fecam, extract):
    extract("--run-dir whole")
    extract("--shard 2/3")
    for command, status in (("fit", 1), ("status", 0)):
        outcome = fecam(command, status)
        assert "missing shards: 0/3, 1/3" in outcome.out + outcome.err
    assert "--force" in extract("--shard 0/3 --img-size 48", status=1).err
    fecam("extract --shard 0/3")
    extract("--shard 1/3")
    for name in ("train", "test"):
        ours, whole = (f"{run}/features/{name}.h5" for run in ("fecam-run", "whole"))
        assert_allclose(stored(ours, "features"), stored(whole, "features"), atol=1e-5)
        assert stored(ours, "header") == stored(whole, "header")
    assert {path.name for path in Path("fecam-run/features").iterdir()} == {
        ".lock",
        "train.h5",
        "test.h5",
    }


def test_status_sends_an_unfinished_extraction_on_and_not_to_training(fecam, extract):
    extract("--shard 2/3")
    assert fecam("status --json").json["next"] == "fecam extract --shard 0/3"


def test_images_that_change_between_shards_start_all_anew(fecam, extract, photos):
    extract("--shard 0/2")
    min((photos / "cat").iterdir()).unlink()
    assert "the images have changed since" in extract("--shard 1/2", status=1).err
    assert fecam("status --json").json["next"] == "fecam extract --force"
    assert "Extracting 59 images" in fecam("extract --force").err


@pytest.mark.parametrize("torn", [TRAIN, TEST])
def test_a_damaged_store_is_made_again_from_the_header_that_is_left(fecam, extract, torn):
    extract()
    before = contents(torn)
    os.truncate(torn, 5000)
    assert fecam("status --json").json["next"] == "fecam extract --force"
    fecam("extract --force")
    assert contents(torn) == before


def test_a_store_with_no_header_left_is_not_replaced_by_the_digits(fecam, extract):
    extract()
    for path in (TRAIN, TEST):
        os.truncate(path, 100)
    for command in ("extract", "run"):
        assert "give --dataset" in fecam(f"{command} --force", status=1).err
    assert not Path("fecam-run/backbone.safetensors").exists()
    assert "Wrote" in extract("--force").err


def test_a_shared_store_that_is_missing_or_unfinished_is_not_written(fecam, extract):
    assert "no features in" in fecam("run --features featurs --run-dir other", status=1).err
    assert not Path("featurs").exists()
    extract("--shard 0/2")
    error = fecam("run --features fecam-run/features --run-dir other", status=1).err
    assert "missing shards: 1/2" in error


def test_shards_of_different_counts_may_overlap(extract):
    extract("--run-dir whole")
    for shard in ("1/3", "0/2", "1/2"):
        extract(f"--shard {shard}")
    assert_allclose(
        stored(TRAIN, "features"), stored("whole/features/train.h5", "features"), atol=1e-5
    )


def test_the_old_store_serves_until_the_new_one_is_whole(fecam, extract):
    extract()
    extract("--force --img-size 48 --shard 0/2")
    assert "using the earlier features" in fecam("fit").err
    assert fecam("evaluate --json").json["settings"]["img_size"] == 32
    assert ".parts keeps the earlier" in fecam("status --json").json["stages"]["extract"]["detail"]
    shutil.rmtree("fecam-run/features/.parts")
    assert fecam("status --json").json["next"] is None


def test_a_damaged_part_is_made_again(fecam, extract, monkeypatch):
    monkeypatch.setattr(extraction, "ROWS_PER_PART", 10)
    extract("--shard 0/2 -b 10")
    next(Path("fecam-run/features/.parts").glob("*-10-20.h5")).write_bytes(b"torn")
    assert "damaged" in extract("--shard 1/2", status=1).err
    assert "Extracting 10 images" in fecam("extract").err


def test_folders_by_domain_give_a_task_for_each(fecam, tmp_path, tiny):
    for seed, domain in enumerate(("day", "dusk", "night")):
        write_class_folders(tmp_path / "scenes" / domain, ["car", "bus"], 10, seed=seed)
    result = fecam(f"run --dataset scenes --scenario domain {tiny} --json").json
    assert [step["classes"] for step in result["steps"]] == [2, 2, 2]


def test_features_are_the_pooled_output_whatever_the_architecture(fecam, photos):
    import timm
    import torch

    torch.save({"state_dict": timm.create_model("mobilenetv3_large_100").state_dict()}, "net.pth")
    network = "--backbone mobilenetv3_large_100 --checkpoint net.pth --img-size 32 --no-amp"
    fecam(f"extract --dataset photos {network}")
    assert stored(TRAIN, "features").shape[1] == 1280


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_a_weights_file_cannot_run_code(fecam, photos):
    import torch

    torch.save({"weight": Trap()}, "trap.pth")
    error = fecam("extract --dataset photos --backbone resnet18 --checkpoint trap.pth", 1).err
    assert "does not hold weights for resnet18" in error
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--backbone resnet81", 2, "resnet18"),
        ("--backbone vit_b16_in21", 2, "did you mean 'vit_b16_in21k'"),
        ("--backbone resnet18.no_such_tag", 2, "no backbone called"),
        ("--backbone trained", 1, "fecam train-base"),
        ("--backbone missing.safetensors", 2, "no weights file"),
        ("--backbone {weights}", 2, "--backbone ARCHITECTURE"),
        ("--backbone resnet18 --checkpoint {weights}", 1, "does not hold weights for resnet18"),
        ("--backbone resnet18 --resize 100", 2, "--img-size"),
        ("--shard 2/2", 2, "I from 0"),
    ],
)
def test_wrong_backbones_are_explained(fecam, photos, tiny_weights, flags, status, message):
    line = f"extract --dataset photos {flags.format(weights=tiny_weights)}"
    assert message in fecam(line, status).err


@pytest.mark.parametrize("when", ["later", "at the same moment"])
def test_shards_on_other_hardware_take_the_precision_of_the_first(
    fecam, photos, tiny, monkeypatch, when
):
    import torch

    from fecam_cli.features.hardware import Hardware
    from fecam_cli.run.stages import making_features as extract

    line, prepare = (
        f"extract --dataset photos {tiny.replace('--no-amp', '--amp')}",
        extract._prepare,
    )

    def first_shard():
        with monkeypatch.context() as older:
            older.setattr(extract, "_prepare", prepare)
            hardware = Hardware(torch.device("cpu"), torch.float16)
            older.setattr("fecam_cli.features.encoder.choose_hardware", lambda *_: hardware)
            fecam(f"{line} --shard 0/2")

    waiting = [first_shard]
    if when == "later":
        waiting.pop()()
    monkeypatch.setattr(
        extract, "_prepare", lambda *a, **k: (prepare(*a, **k), waiting and waiting.pop()())[0]
    )
    err = fecam(f"{line} --shard 1/2").err
    assert "on cpu in float16" in err or "cuda:0 in float16" in err
    assert "Wrote fecam-run/features" in err
