import pytest

from fecam_cli.errors import FecamError
from tests.layouts import write_class_folders
from tests.material import open_dataset


def tree(root, folders, count=1, **options):
    return open_dataset(str(write_class_folders(root, folders.split(), count, size=4)), **options)


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Train", "Validation")])
def test_a_class_missing_from_a_split_shifts_no_label(tmp_path, train, test):
    dataset = tree(tmp_path, f"{train}/a {train}/b {train}/d {test}/a {test}/c {test}/d")
    assert dataset.train.class_names == ["a", "b", "c", "d"]
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([0, 1, 3], [0, 2, 3])
    assert dataset.test.ids_of()[0] == f"{test}/a/000.png"
    assert not dataset.settings.given("split_seed")


@pytest.mark.parametrize("names", ["0 1 2 10", "10 2 B a"])
def test_classes_are_in_text_order_unless_all_are_integers(tmp_path, names):
    assert tree(tmp_path, names, 2).train.class_names == names.split()


def test_spellings_of_an_accent_match_across_splits(tmp_path):
    assert tree(tmp_path, "train/caf\u00e9 test/cafe\u0301").train.class_names == ["caf\u00e9"]


def test_a_held_out_split_is_stratified_and_follows_the_seed(tmp_path):
    first, again, other = (tree(tmp_path, "a b", 10, split_seed=seed) for seed in (1, 1, 2))
    assert first.settings.given("split_seed")
    assert first.test.labels.tolist() == [0, 0, 1, 1]
    assert first.test.ids_of() == again.test.ids_of() != other.test.ids_of()
    assert not set(first.test.ids_of()) & set(first.train.ids_of())


def test_the_split_of_a_class_does_not_depend_on_the_others(tmp_path):
    alone, joined = tree(tmp_path, "b", 10), tree(tmp_path, "a b c", 10)
    assert alone.test.ids_of() == [each for each in joined.test.ids_of() if each.startswith("b/")]


def test_every_class_keeps_a_training_image(tmp_path):
    write_class_folders(tmp_path, ["single"], 1)
    assert tree(tmp_path, "pair", 2, test_fraction=0.99).train.labels.tolist() == [0, 1]


@pytest.mark.parametrize("unlabelled", ["test", "test/unknown"])
def test_val_is_used_where_test_has_no_labels(tmp_path, unlabelled):
    assert tree(tmp_path, f"train/a val/a {unlabelled}").test.ids_of() == ["val/a/000.png"]


@pytest.mark.parametrize("folders", ["train/a", "train/a test"])
def test_without_labelled_test_images_some_are_held_out(tmp_path, folders):
    dataset = tree(tmp_path, folders, 5)
    assert (dataset.train.class_names, dataset.settings.test_fraction) == (["a"], 0.2)


@pytest.mark.parametrize("folders", ["pets/a pets/b", "export/train/a export/train/b"])
def test_the_top_folder_of_an_archive_is_no_part_of_a_class_name(tmp_path, folders):
    dataset = tree(tmp_path / "pets", folders, 2)
    assert (dataset.name, dataset.train.class_names) == ("pets", ["a", "b"])


@pytest.mark.parametrize(
    ("folders", "domains", "test_domains"),
    [
        ("s11/a s2/a", ["s2", "s11"], [1, 0]),
        ("train/s11/a train/s2/a test/s1/a", ["s2", "s11", "s1"], [2, 2]),
        ("train/s11/a train/s2/a test/a", ["s2", "s11"], None),
    ],
)
def test_domains_are_in_natural_order(tmp_path, folders, domains, test_domains):
    dataset = tree(tmp_path, folders, 2, scenario="domain")
    assert (dataset.train.class_names, dataset.train.domain_names) == (["a"], domains)
    found = dataset.test.domains
    assert (found if found is None else found.tolist()) == test_domains


@pytest.mark.parametrize(
    ("folders", "by_domain", "cause"),
    [
        ("", False, "no images"),
        (". a", False, "outside any class folder"),
        ("train test", False, "outside any class folder"),
        ("train/a test/b", False, "not among the training classes"),
        ("a b", True, "both a domain and a class"),
    ],
)
def test_a_wrong_layout_shows_the_expected_one(tmp_path, folders, by_domain, cause):
    with pytest.raises(FecamError, match=f"(?s){cause}.*<class>/<image>"):
        tree(tmp_path, folders, scenario="domain" if by_domain else None)


def test_folders_that_differ_only_in_case_are_refused_unless_confirmed(tmp_path):
    with pytest.raises(FecamError, match="both 'hat' and 'Hat'"):
        tree(tmp_path, "train/hat train/bag test/Hat test/bag")
    (tmp_path / "fecam-classes.txt").touch()
    assert open_dataset(str(tmp_path)).train.class_names == ["Hat", "bag", "hat"]


@pytest.mark.parametrize("part", ["thumbnails", "Images", "hat"])
def test_a_folder_that_may_be_a_part_of_its_class_is_refused_unless_confirmed(tmp_path, part):
    with pytest.raises(FecamError, match=f"{part} may be a part of the class 'hat'"):
        tree(tmp_path, f"bag hat hat/{part}", 2)
    (tmp_path / "fecam-classes.txt").touch()
    assert open_dataset(str(tmp_path)).train.class_names == ["bag", "hat", f"hat/{part}"]


@pytest.mark.parametrize("folders", ["bag/photos hat/photos", "cats dogs/husky dogs/pug"])
def test_nested_classes_that_leave_no_doubt_need_no_confirmation(tmp_path, folders):
    assert tree(tmp_path, folders, 2).train.class_names == folders.split()
