"""Parquet files and WebDataset shards."""

import gzip
import json
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.packing import pack, write_parquet, write_tar
from fecam_cli.data.containers import fetched, spooled
from fecam_cli.data.images import open_image
from fecam_cli.errors import FecamError
from fecam_cli.features import encoder
from tests.layouts import write_class_folders
from tests.material import open_dataset, stored

NAMES = ["ant", "bee", "café"]
FORMS = ["parquet", "shards"]


@pytest.fixture
def folders(tmp_path):
    for seed, (split, count) in enumerate({"train": 9, "test": 4, "validation": 2}.items()):
        write_class_folders(tmp_path / "folders" / split, NAMES, count, seed=seed)
    return tmp_path / "folders"


@pytest.fixture
def png(folders):
    return (folders / "train/ant/000.png").read_bytes()


def rows(run, split):
    """A split's labels and features, in the order of the images' fingerprints."""
    file = f"{run}/features/{split}.h5"
    order = stored(file, "fingerprints").argsort()
    return stored(file, "class_names")[stored(file, "labels")[order]], stored(file, "features")[
        order
    ]


def assert_same_features(run, other):
    for split in ("train", "test", "val"):
        (labels, features), (their_labels, theirs) = rows(run, split), rows(other, split)
        assert labels.tolist() == their_labels.tolist()
        np.testing.assert_allclose(features, theirs, atol=1e-5)


def write_table(path, /, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return str(path)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_container_gives_the_features_of_its_folders_whole_or_in_shards(
    fecam, folders, tiny, form
):
    pack(folders, Path("packed"), form)
    fecam(f"extract --dataset folders {tiny} --run-dir plain")
    notes = fecam(f"extract --dataset packed {tiny} --run-dir whole").err
    assert "3 classes, with 27 training, 6 validation and 12 test images" in notes
    for shard in ("2/3", "0/3", "1/3"):
        fecam(f"extract --dataset packed {tiny} --shard {shard} --run-dir parts")
    assert_same_features("whole", "plain")
    assert_same_features("parts", "plain")
    assert "is current" in fecam("extract --run-dir parts").err


@pytest.mark.parametrize("form", FORMS)
def test_an_extraction_resumes_within_a_container(fecam, folders, tiny, form, monkeypatch):
    pack(folders, Path("packed"), form)
    batches, run = iter(range(3)), encoder.Encoder.begin

    def stopping(self, pixels):
        if next(batches, None) is None:
            raise FecamError("stopped")
        return run(self, pixels)

    with monkeypatch.context() as patch:
        patch.setattr(encoder.Encoder, "begin", stopping)
        fecam(f"extract --dataset packed {tiny} -b 5", status=1)
    assert "Resuming: 15 images already done" in fecam("extract").err
    fecam(f"extract --dataset folders {tiny} --run-dir plain")
    assert_same_features("fecam-run", "plain")


@pytest.mark.parametrize("form", FORMS)
def test_every_command_that_takes_images_takes_a_container(fecam, folders, tiny, form):
    pack(folders, Path("packed"), form)
    added = fecam(f"add packed {tiny} --json").json
    assert {each["label"]: each["added"] for each in added} == dict.fromkeys(NAMES, 9)
    assert fecam("evaluate packed --json").json["last_accuracy"] == 100
    assert len(fecam("predict packed --json").json) == 45
    line = "train-base --dataset packed --backbone test_resnet --epochs 1 --init-cls 2"
    assert "Cosine head" in fecam(f"{line} --augment imagenet -b 8 --run-dir trained").out


@pytest.mark.parametrize("form", FORMS)
def test_members_are_the_same_images_in_any_order(folders, tmp_path, form):
    images = open_dataset(str(pack(folders, tmp_path / "packed", form))).train.images_of()[::-1]
    alone = [open_image(image).tobytes() for image in images]
    assert [open_image(image).tobytes() for image in fetched(images)] == alone
    assert [open_image(image).tobytes() for image in spooled(images)] == alone


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_is_cut_short_is_named(fecam, folders, form):
    file = max(pack(folders, Path("packed"), form).rglob("train-*"))
    file.write_bytes(file.read_bytes()[:9000])
    error = fecam("inspect packed", status=1).err
    assert f"cannot read {file.resolve()}" in error
    assert "download it again" in error


def test_classes_keep_the_numbers_of_the_metadata(folders, tmp_path):
    images = sorted(folders.glob("train/*/*"))
    names = ["zebra", "crane", "crane"]
    write_parquet(tmp_path / "a.parquet", [(f, k % 3) for k, f in enumerate(images)], names)
    found = open_dataset(str(tmp_path / "a.parquet")).train.class_names
    assert found == ["zebra", "crane (1)", "crane (2)"]


def test_a_test_split_with_hidden_labels_gives_way_to_the_validation_split(folders, tmp_path):
    root = pack(folders, tmp_path / "packed", "parquet", files=1)
    hidden = [(file, -1) for file in folders.glob("test/*/*")]
    write_parquet(next(root.glob("data/test-*")), hidden, NAMES)
    dataset = open_dataset(str(root))
    assert (len(dataset.test), dataset.val, dataset.train.class_names) == (6, None, NAMES)


def test_columns_are_told_by_their_type_or_named(tmp_path, png):
    file = write_table(tmp_path / "a.parquet", jpg=[png] * 4, kind=list("aabb"), age=[1, 2, 1, 2])
    with pytest.raises(FecamError, match="set --label-column to one of 'kind', 'age'"):
        open_dataset(file)
    assert open_dataset(file, label_column="kind").train.class_names == ["a", "b"]
    assert open_dataset(file, label_column="age").train.class_names == ["1", "2"]


def test_a_column_of_paths_leads_to_the_images(tmp_path, folders):
    files = [str(file.relative_to(tmp_path)) for file in sorted(folders.glob("train/*/000.png"))]
    file = write_table(tmp_path / "a.parquet", path=files, label=list("aab"))
    assert open_image(open_dataset(file).test.images[0]).size == (32, 32)


def test_two_configurations_are_not_mixed(folders, tmp_path):
    for name in ("small", "large"):
        pack(folders, tmp_path / "packed" / name, "parquet")
    with pytest.raises(FecamError, match=r"several \w+ splits"):
        open_dataset(str(tmp_path / "packed"))


def test_parquet_says_how_to_install_its_extra(fecam, folders, monkeypatch):
    pack(folders, Path("packed"), "parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert 'pip install ".[parquet]"' in fecam("inspect packed", status=1).err


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("name", ["train-0.tar", "train-0.tar.gz"])
def test_any_tar_format_gives_the_names_and_bytes_that_were_written(tmp_path, png, form, name):
    keys = [f"{'long/' * 25}été{k}" for k in range(4)]
    files = [(key + end, data) for key in keys for end, data in ((".png", png), (".cls", b"7\n"))]
    write_tar(tmp_path / name, [("._0.png", b"junk"), *files], form)
    dataset = open_dataset(str(tmp_path / name))
    assert sorted(dataset.train.ids_of() + dataset.test.ids_of()) == [f"{name}/{k}" for k in keys]
    assert dataset.train.class_names == ["7"]
    assert {image.data for image in fetched(dataset.train.images_of())} == {png}


def test_a_label_may_lie_in_a_samples_json(tmp_path, png):
    records = [json.dumps({"label": k % 2, "width": 32}).encode() for k in range(4)]
    files = [pair for k in range(4) for pair in ((f"{k}.png", png), (f"{k}.json", records[k]))]
    write_tar(tmp_path / "train-0.tar", files)
    assert open_dataset(str(tmp_path / "train-0.tar")).train.class_names == ["0", "1"]


def test_an_archive_of_class_folders_is_not_taken_for_shards(tmp_path, png):
    write_tar(tmp_path / "pets.tar", [("cat/1.png", png), ("dog/1.png", png)])
    with pytest.raises(FecamError, match="unpack it"):
        open_dataset(str(tmp_path / "pets.tar"))


def test_a_stray_archive_does_not_displace_class_folders(photos, png):
    write_tar(photos / "backup.tar", [("1.png", png), ("1.cls", b"0")])
    assert open_dataset(str(photos)).reader == "class folders"


def test_the_files_of_a_sample_need_not_be_neighbours(tmp_path, png):
    labels = [(f"{k}.cls", b"%d" % (k % 2)) for k in range(6)]
    write_tar(
        tmp_path / "a.tar", [*labels[:2], *((f"{k}.png", png) for k in range(6)), *labels[2:]]
    )
    train = open_dataset(str(tmp_path / "a.tar")).train
    assert [int(name[-1]) % 2 for name in train.ids_of()] == train.labels.tolist()


def test_a_name_that_comes_twice_is_refused(tmp_path, png):
    write_tar(tmp_path / "a.tar", [("0.png", png), ("0.cls", b"0")] * 2)
    with pytest.raises(FecamError, match=r"0\.png twice"):
        open_dataset(str(tmp_path / "a.tar"))


@pytest.mark.parametrize("labels", [[0.0, 1.0] * 2, [[0], [1]] * 2, ["0", "1"] * 2])
def test_a_column_called_label_is_the_label_whatever_its_type(tmp_path, png, labels):
    file = write_table(tmp_path / "a.parquet", image=[png] * 4, label=labels, by=list("aabb"))
    assert open_dataset(file).train.class_names == ["0", "1"]


def test_a_label_may_be_a_partition(tmp_path, png):
    table = pa.table({"image": [png] * 4, "id": range(4), "label": ["red fox", "cat"] * 2})
    pq.write_to_dataset(table, tmp_path / "pets", partition_cols=["label"])
    assert open_dataset(str(tmp_path / "pets")).train.class_names == ["cat", "red fox"]


def test_an_unknown_split_is_not_trained_on(tmp_path, png):
    file = write_table(tmp_path / "a.pq", image=[png] * 2, label=[0, 0], split=["train", "holdout"])
    with pytest.raises(FecamError, match="the split 'holdout'"):
        open_dataset(file)


def test_test_labels_of_minus_one_are_none(tmp_path, png):
    for split, labels in {"train": [0, 1], "val": [0, 1, 1], "test": [-1]}.items():
        write_table(tmp_path / f"{split}.parquet", image=[png] * len(labels), label=labels)
    assert len(open_dataset(str(tmp_path)).test) == 3


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"npy": b"\x93NUMPY\1\0"}, "no image with a label"),
        ({"txt": b"cat", "json": b'{"width": 32}'}, "--label-column to one of 'txt', 'width'"),
    ],
)
def test_a_shards_other_files_are_not_taken_for_labels(tmp_path, png, others, message):
    write_tar(
        tmp_path / "a.tar", [(f"0.{end}", data) for end, data in {"png": png, **others}.items()]
    )
    with pytest.raises(FecamError, match=message):
        open_dataset(str(tmp_path / "a.tar"))


def four_samples(png):
    return [pair for k in range(4) for pair in ((f"{k}.png", png), (f"{k}.cls", b"%d" % (k % 2)))]


def headers_of(path):
    with tarfile.open(path) as archive:
        return archive.getmembers()


def with_header(data, start, place, value):
    """A tar's bytes with a field of one header replaced, and its checksum made right."""
    header = bytearray(data[start : start + 512])
    header[place : place + len(value)], header[148:156] = value, b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return data[:start] + header + data[start + 512 :]


@pytest.mark.parametrize("form", ["gzip", "no end", "v7", "joined", "repeated keys"])
def test_shards_of_other_forms_are_read_whole(tmp_path, png, form):
    write_tar(path := tmp_path / "a.tar", four_samples(png), tarfile.USTAR_FORMAT)
    data, headers, count = path.read_bytes(), headers_of(path), 4
    end = headers[-1].offset_data + 512
    if form == "v7":
        for header in headers:
            data = with_header(data, header.offset, 257, bytes(8))
    if form in ("joined", "repeated keys"):
        data, count = (data if form == "joined" else data[:end]) + data, 8
    path.write_bytes({"gzip": gzip.compress(data), "no end": data[:end]}.get(form, data))
    found = open_dataset(str(path))
    assert len({*found.train.ids_of(), *found.test.ids_of()}) == count
    assert {image.data for image in fetched(found.train.images_of())} == {png}


@pytest.mark.parametrize(
    ("fault", "cause"), [("bit", "bad checksum"), ("sparse", "sparse"), ("case", "twice")]
)
def test_a_shard_that_would_lose_samples_is_refused(tmp_path, png, fault, cause):
    more = [("3.CLS", b"0")] if fault == "case" else []
    write_tar(path := tmp_path / "a.tar", four_samples(png) + more, tarfile.GNU_FORMAT)
    data, start = bytearray(path.read_bytes()), headers_of(path)[4].offset
    data[start + 1] ^= fault == "bit"
    path.write_bytes(with_header(data, start, 156, b"S") if fault == "sparse" else data)
    with pytest.raises(FecamError, match=cause):
        open_dataset(str(path))


def test_a_samples_json_may_have_its_split(tmp_path, png):
    splits = [json.dumps({"split": name}).encode() for name in ("train", "train", "test", "test")]
    files = sorted([*four_samples(png), *((f"{k}.json", each) for k, each in enumerate(splits))])
    write_tar(tmp_path / "a.tar", files)
    assert open_dataset(str(tmp_path / "a.tar")).test.ids_of() == ["a.tar/2", "a.tar/3"]


def write_numbered_shards(folder, png, names):
    """Each shard has one image of the class 0 and one of the class 1."""
    folder.mkdir(exist_ok=True)
    for name in names.split():
        write_tar(
            folder / f"{name}.tar",
            {"a.png": png, "a.cls": b"0", "b.png": png, "b.cls": b"1"}.items(),
        )


def test_a_pattern_names_some_shards_of_a_folder(tmp_path, png):
    root = tmp_path / "{x,y}"  # a folder that exists means itself
    write_numbered_shards(root, png, "train-08 train-09 train-10 test-08 test-09 other-08")
    (root / "classnames.txt").write_text("ant\nbee\n")
    one = open_dataset(f"{root}/train-{{09..10}}.tar")
    assert (one.train.class_names, one.settings.test_fraction) == (["ant", "bee"], 0.2)
    ids = one.train.ids_of() + one.test.ids_of()
    assert {each.partition("/")[0] for each in ids} == {"train-09.tar", "train-10.tar"}
    both = open_dataset(f"{root}/{{test,train}}-{{08,08}}.tar")
    assert (len(both.train), both.test.ids_of()) == (2, ["test-08.tar/a", "test-08.tar/b"])


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("train-{0..2}.tar", "train-2.tar does not exist"),
        ("train-{0..1.tar", "does not exist"),
        ("train-{0..99999999999}.tar", "check (its range|the pattern)"),
        ("{train,other}-0.tar", "which files .* are for training"),
        ("train-{0..1}.jpg", "not a folder, a file or a known"),
    ],
)
def test_a_pattern_that_names_other_files_is_refused(tmp_path, png, pattern, cause):
    write_numbered_shards(tmp_path, png, "train-0 train-1 other-0")
    with pytest.raises(FecamError, match=cause):
        open_dataset(str(tmp_path / pattern))


@pytest.mark.parametrize("form", FORMS)
def test_every_command_takes_a_pattern(fecam, folders, tiny, form, monkeypatch):
    pack(folders, Path("packed"), form)
    pattern = {
        "parquet": "packed/data/{train,test}-00000-of-00002.parquet",
        "shards": "packed/{train,test}-{000000..000001}.tar",
    }[form]
    splits = fecam(f"inspect {pattern} --json").json["splits"]
    added = fecam(f"add {pattern} {tiny} --json").json
    assert sum(each["added"] for each in added) == splits["train"]
    assert len(fecam(f"predict {pattern} --json").json) == sum(splits.values())
    scored = fecam(f"evaluate {pattern} --json").json["per_class"]
    assert sum(each["samples"] for each in scored) == splits["test"]
    fecam(f"extract --dataset {pattern} {tiny} --run-dir stages")
    monkeypatch.chdir(folders)
    assert fecam("extract --run-dir ../stages").err.strip().endswith("is current")
