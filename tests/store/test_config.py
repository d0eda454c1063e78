import pytest

from fecam_cli.errors import FecamError
from fecam_cli.settings import Settings
from fecam_cli.store.config import format_config, read_config


def test_a_written_file_reads_back(tmp_path):
    settings = Settings(dataset='C:\\my "photos" é', gamma1=0.5, tukey="off", amp=False, seed=0)
    (tmp_path / "fecam.toml").write_text(format_config(settings))
    assert read_config(tmp_path / "fecam.toml") == settings


def test_names_and_numbers_may_be_typed_as_on_the_command_line(tmp_path):
    (tmp_path / "fecam.toml").write_text(
        "\ufeffinit-cls = 4\r\n[other]\r\nTukey = 0.5\r\ngamma1 = 2"
    )
    assert read_config(tmp_path / "fecam.toml") == Settings(init_cls=4, tukey="0.5", gamma1=2.0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("incremnt = 2", "did you mean 'increment'"),
        ("seed = 'one'", "--seed must be a whole number"),
        ("amp = 1", "true or false"),
        ("dataset = photos", "not valid TOML"),
        ("seed = 1\n[tasks]\nseed = 2", "twice"),
        ("format_version = 2", "upgrade fecam"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "fecam.toml").write_text(text)
    with pytest.raises(FecamError, match=message):
        read_config(tmp_path / "fecam.toml")
