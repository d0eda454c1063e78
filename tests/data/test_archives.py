import errno
import hashlib
import os
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import filelock
import pytest

from fecam_cli.data.builtin import BUILTIN
from fecam_cli.data.builtin.archives import Archive, install
from fecam_cli.errors import FecamError
from tests.layouts import MINIATURES
from tests.material import open_dataset

PUBLIC = [name for name, known in BUILTIN.items() if known.archive and known.archive.url]
KINDS = {".zip": "zip", ".tar": "tar", ".gz": "gztar", ".tgz": "gztar"}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A server on loopback, on which `publish` puts a miniature in place of the real archive."""
    folder, requests = tmp_path / "site", []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    def publish(name):
        archive, top = BUILTIN[name].archive, MINIATURES[name](folder, 2).name
        file = folder / archive.file
        shutil.move(shutil.make_archive(folder / "new", KINDS[file.suffix], folder, top), file)
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        archive = replace(archive, url=url, md5=hashlib.md5(file.read_bytes()).hexdigest())
        monkeypatch.setitem(BUILTIN, name, replace(BUILTIN[name], archive=archive))
        return file

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield SimpleNamespace(publish=publish, requests=requests)
        server.shutdown()


def contents(folder):
    return [path.name for path in folder.iterdir() if path.suffix != ".lock"]


def open_together(data_dir):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(partial(open_dataset, data_dir=data_dir), ["cub200"] * 4))


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_data_set_is_downloaded_once(tmp_path, site, name):
    site.publish(name)
    for _ in range(2):
        assert open_dataset(name, data_dir=tmp_path / "data").name == name
    assert len(site.requests) == 1
    assert contents(tmp_path / "data") == [BUILTIN[name].archive.folder]


def test_jobs_that_start_together_share_one_download(tmp_path, site):
    site.publish("cub200")
    assert [len(each.train) for each in open_together(tmp_path / "data")] == [12] * 4
    assert len(site.requests) == 1


def test_jobs_that_start_together_need_no_locks(tmp_path, site, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    site.publish("cub200")
    assert [len(each.train) for each in open_together(tmp_path / "data")] == [12] * 4
    assert contents(tmp_path / "data") == ["CUB_200_2011"]


@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda file: os.truncate(file, 99), "checksum"), (os.remove, "network")]
)
def test_a_failed_download_leaves_nothing(tmp_path, site, spoil, cause):
    spoil(site.publish("cifar100"))
    with pytest.raises(FecamError, match=cause):
        open_dataset("cifar100", data_dir=tmp_path / "data")
    assert contents(tmp_path / "data") == []


def test_what_a_killed_job_left_long_ago_is_removed(tmp_path, site):
    site.publish("cifar100")
    leftover = tmp_path / "data" / ".cifar-100-python.partial-x"
    leftover.mkdir(parents=True)
    os.utime(leftover, (0, 0))
    open_dataset("cifar100", data_dir=tmp_path / "data")
    assert not leftover.exists()


def test_without_downloads_only_an_archive_at_hand_is_used(tmp_path, site):
    file, data_dir = site.publish("cifar100"), tmp_path / "data"
    with pytest.raises(FecamError, match="--data-dir, or download http"):
        open_dataset("cifar100", data_dir=data_dir, download=False)
    data_dir.mkdir()
    shutil.copy(file, data_dir)
    assert open_dataset("cifar100", data_dir=data_dir, download=False).name == "cifar100"
    assert not site.requests


@pytest.mark.parametrize("name", ["../../../escaped", "{}/escaped", "set\\..\\..\\escaped"])
def test_no_name_in_an_archive_leads_outside_its_folder(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr(name.format(tmp_path), "x")
        zipped.writestr("set/plain", "x")
    folder = install(Archive("a.zip", "set"), tmp_path / "data", tmp_path / "a.zip")
    assert (folder / "plain").exists()
    assert all(path.is_relative_to(folder) for path in tmp_path.rglob("*escaped"))


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_links_to_the_outside_and_devices_in_an_archive_are_refused(tmp_path, kind):
    entry = tarfile.TarInfo("set/link")
    entry.type, entry.linkname = kind, str(tmp_path)
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(entry)
    with pytest.raises(FecamError, match=r"link to an absolute path|special file"):
        install(Archive("a.tar", "set"), tmp_path / "data", tmp_path / "a.tar")
