import pytest

from tests.layouts import write_class_folders
from tests.material import snapshot


@pytest.mark.slow
def test_status_leads_from_an_empty_folder_to_a_report(fecam, tmp_path):
    fecam("init --backbone test_resnet --epochs 2")
    typed = []
    while command := fecam("status --json").json["next"]:
        typed.append(command.split()[1])
        assert len(typed) <= 4
        fecam(command.removeprefix("fecam "))
    assert typed == ["train-base", "extract", "fit", "evaluate"]
    assert "digits" in (tmp_path / "fecam-run/report.html").read_text()


def test_run_does_only_what_is_missing_or_stale(fecam, photos):
    fecam("run --dataset photos --backbone test_resnet --epochs 1 --no-amp")
    before = snapshot("fecam-run")
    assert fecam("run").err.count("is current") == 4
    assert snapshot("fecam-run") == before
    assert fecam("run --force --gamma1 5").err.count("is current") == 2


def test_a_flag_beats_the_file_which_beats_the_default(fecam, imported):
    fecam("init --init-cls 2 --increment 4")
    written = (imported / "fecam.toml").read_bytes()
    steps = fecam("run --increment 8 --json").json["steps"]
    assert [step["classes"] for step in steps] == [2, 10]
    assert (imported / "fecam.toml").read_bytes() == written


def test_an_edited_file_makes_a_stage_stale(fecam, imported):
    fecam("run")
    (imported / "fecam.toml").write_text("gamma1 = 7")
    assert fecam("status --json").json["next"] == "fecam fit --force"
    assert "Evaluating as fitted" in fecam("evaluate").err


def test_init_replaces_a_file_only_by_force(fecam):
    fecam("init --seed 1")
    assert "--force" in fecam("init --seed 2", status=1).err
    assert "cifar100-t5" in fecam("init --preset cifar100-5", status=2).err


def test_a_pretrained_backbone_keeps_the_data_of_a_trained_run(fecam, photos, tiny):
    fecam("train-base --dataset photos --backbone test_resnet --epochs 1 --no-amp")
    fecam(f"extract {tiny}")
    fecam("fit --task 1")
    result = fecam("run --json").json
    assert (result["dataset"], "tiny.safetensors" in result["backbone"]) == ("photos", True)
    assert fecam("status --json").json["next"] is None


TRAIN = "--backbone test_resnet --epochs 1 --no-amp"


def test_run_only_reads_a_shared_store_even_a_stale_one(fecam, photos):
    fecam(f"run --dataset photos {TRAIN} --run-dir first")
    before = snapshot("first")
    min((photos / "cat").iterdir()).unlink()
    assert "the images have changed" in fecam("run --features first/features").err
    assert "leave out --features" in fecam("run --force --img-size 48", status=1).err
    fecam("fit --force")
    fecam("evaluate")
    assert snapshot("first") == before


def test_a_moved_store_is_recorded(fecam, imported):
    fecam("fit")
    (imported / "features").rename("moved")
    fecam("fit --features moved")
    assert fecam("evaluate --json").json["last_accuracy"] > 80


def test_a_line_deleted_from_the_file_returns_to_its_default(fecam, photos, tiny):
    fecam(f"init --dataset photos {tiny} --shots 2 --gamma1 100")
    fecam("run")
    config = photos.parent / "fecam-run/fecam.toml"
    config.write_text(config.read_text().replace("shots = 2", "").replace("gamma1 = 100.0", ""))
    detail = fecam("status --json").json["stages"]["fit"]["detail"]
    assert "--shots was 2, now unset; --gamma1 was 100, now 3" in detail
    result = fecam("run --force --json").json
    assert (result["few_shot"], result["settings"]["gamma1"]) == (None, 3)


def test_later_commands_keep_the_fitted_settings(fecam, imported):
    fecam("fit --recipe algorithm1 --gamma1 50")
    steps = fecam("evaluate --json").json["steps"]
    assert fecam("evaluate --method fecam --json").json["steps"] == steps
    assert fecam("compare --methods fecam --json").json[0]["steps"] == steps


def test_a_moved_data_set_keeps_the_split_that_the_backbone_was_trained_on(fecam, photos):
    fecam(f"train-base --dataset photos --split-seed 7 {TRAIN}")
    photos.rename("renamed")
    assert "another split" in fecam("extract --dataset renamed --split-seed 8", status=1).err
    fecam("extract --dataset renamed")
    fecam("fit")
    assert fecam("evaluate --json").json["settings"]["split_seed"] == 7


def test_a_backbone_retrained_on_other_data_takes_the_features_with_it(fecam, photos):
    fecam(f"run --dataset photos {TRAIN}")
    write_class_folders(photos.parent / "others", "wxyz", 6)
    fecam("train-base --dataset others --force")
    assert "others" in fecam("extract", status=1).err
    assert "in float32" in fecam("extract --force").err


def test_force_starts_a_training_anew_whose_state_is_damaged(fecam, photos):
    fecam(f"train-base --dataset photos {TRAIN}")
    state = bytearray((photos.parent / "fecam-run/backbone.safetensors").read_bytes())
    state[-1] ^= 1
    (photos.parent / "fecam-run/training.safetensors").write_bytes(state)
    assert "checksum" in fecam("train-base", status=1).err
    assert "Epoch 1/1" in fecam("train-base --force").err


def test_the_next_command_names_the_run_directory(fecam):
    assert fecam("status --json --run-dir 'my run'").json["next"].endswith("--run-dir 'my run'")


def test_the_next_command_names_the_store_only_where_it_takes_one(fecam):
    assert fecam("status --json --features f").json["next"] == "fecam extract --features f"
    fecam("init --epochs 1")
    assert fecam("status --json --features f").json["next"] == "fecam train-base"


def test_a_run_directory_may_be_its_own_store(fecam, imported):
    fecam("import blobs.npz --run-dir here --features here")
    assert fecam("run --run-dir here --features here --json").json["last_accuracy"] > 80


def test_a_run_on_another_runs_backbone_trains_none_of_its_own(fecam, photos):
    fecam("train-base --dataset photos --backbone test_resnet --epochs 1 --no-amp --run-dir other")
    fecam("extract --backbone other/backbone.safetensors --no-amp")
    assert fecam("status --json").json["next"] == "fecam fit"
    assert "Training" not in fecam("run").err


def test_a_damaged_shared_store_is_named_and_left_alone(fecam, imported):
    (imported / "features/train.h5").write_bytes(b"torn")
    (line,) = fecam("run --force --features fecam-run/features --run-dir b", 1).err.splitlines()
    assert "train.h5 is damaged" in line
