import pytest

from fecam_cli.errors import FecamError
from tests.layouts import write_class_folders
from tests.material import open_dataset

ROWS = "a/000.png,red fox,train\nb c/000.png,caf\u00e9,train\na/001.png,red fox,test\n"
CLEAN = "path,label,split\n" + ROWS
FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "spaces": CLEAN.replace(",", " "),
    "spaces without header": ROWS.replace(",", "  "),
    "no header": ROWS,
    "header in other words": "File Name,CLASS,Set\n" + ROWS.replace("test", "Val"),
    "header in another language": "Bild,Klasse,Teil\n" + ROWS,
    "title": "Our animals, by class,,\n,,\n" + CLEAN,
    "comments": "# path,label,split\n" + ROWS + "# a/002.png,red fox,test\n",
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "windows": "\ufeff" + CLEAN.replace("/", "\\").replace("\n", "\r\n"),
    "windows drive": CLEAN.replace("\n", "\nC:\\Users\\Ann\\", 3).replace("/", "\\"),
    "decomposed": CLEAN.replace("\u00e9", "e\u0301"),
    "no-break space": CLEAN.replace("red fox", "red\u00a0fox", 1),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "joined to itself": CLEAN + CLEAN,
    "other columns in another order": ",split,label,path,note\n"
    '0,train,red fox,./a/000.png,"dark, blurred"\n1,train,caf\u00e9,b c/000.png,\n'
    "2,test,red fox,a/001.png,",
}


def listed(folder, text, **options):
    write_class_folders(folder, ["a", "b c"], 3, size=4)
    (folder / "pets.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return open_dataset(str(folder / "pets.csv"), **options)


@pytest.mark.parametrize("form", FORMS)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, form):
    dataset = listed(tmp_path, FORMS[form])
    assert (dataset.name, dataset.train.class_names) == ("pets", ["caf\u00e9", "red fox"])
    assert dataset.train.ids_of() == ["a/000.png", "b c/000.png"]
    assert dataset.train.labels.tolist() == [1, 0]
    assert dataset.test.images_of() == [tmp_path / "a/001.png"]
    assert (dataset.train.domain_names, dataset.settings.test_fraction) == ([], None)


def test_without_a_split_column_images_are_held_out_and_train_is_a_label(tmp_path):
    dataset = listed(tmp_path, "a/000.png train\na/001.png train\na/002.png bus")
    assert (dataset.train.class_names, len(dataset.test), dataset.settings.test_fraction) == (
        ["bus", "train"],
        1,
        0.2,
    )


@pytest.mark.parametrize("header", ["", "path,label,split,domain\n"])
def test_a_fourth_column_gives_domains(tmp_path, header):
    rows = "a/000.png,1,train,d10\na/001.png,1,train,d9\na/002.png,1,test,d1"
    dataset = listed(tmp_path, header + rows)
    assert (dataset.train.domain_names, dataset.train.domains.tolist()) == (
        ["d9", "d10", "d1"],
        [1, 0],
    )


def test_paths_may_start_at_the_data_folder(tmp_path):
    images = write_class_folders(tmp_path / "images", ["x"], 2)
    dataset = listed(tmp_path, "x/000.png 0\nx/001.png 0", data_dir=images)
    assert dataset.train.images[0].parent == images / "x"


def test_a_missing_image_stays_listed_to_be_reported_as_broken(tmp_path):
    assert "a/gone.png" in listed(tmp_path, CLEAN + "a/gone.png,red fox,train").train.ids_of()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no line has"),
        (b"\x89\0\1\2" * 99, "no line has"),
        ("path,label\n", "no rows"),
        (CLEAN + "Total,3,train", "line 5 has 'Total' for an image"),
        (CLEAN + "a/002.png,,train", "line 5 has no label"),
        (CLEAN + "a/002.png,fox, red,train", "line 5 has too many cells"),
        (ROWS + "a/002.png,fox,trian", "line 4 has the split 'trian'"),
        (CLEAN + "a/000.png,red fox,test", "lines 2 and 5 disagree"),
        ("path,one,other\na/000.png,x,y", "which column"),
        ("gone.png,x", "none of its images exists"),
        ("a/000.png,x,test", "no training images"),
    ],
)
def test_a_faulty_list_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(FecamError, match=cause):
        listed(tmp_path, text)
