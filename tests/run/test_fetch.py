from tests.layouts import cifar100


def test_a_data_set_is_fetched_only_if_it_is_not_there(fecam, tmp_path):
    line = "fetch --preset cifar100-t5 --data-dir data"
    fecam(line, status=1)  # no download works in the tests
    cifar100(tmp_path / "data", 4)
    fecam(line)
    assert not (tmp_path / "fecam-run").exists()
