from tests.material import snapshot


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
