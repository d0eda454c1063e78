import numpy as np
import pytest

from fecam_cli.data.samples import Samples, encode
from fecam_cli.data.tasks import class_order, plan_tasks, task_sizes
from fecam_cli.errors import FecamError
from fecam_cli.settings import Settings


def listing(classes, each, ids=None):
    return Samples(
        class_names=[f"c{k}" for k in range(classes)],
        domain_names=[],
        ids=encode(ids or map(str, range(classes * each))),
        labels=np.repeat(np.arange(classes), each),
        domains=None,
    )


@pytest.mark.parametrize(
    ("classes", "first", "increment", "sizes"),
    [
        (100, None, None, [50] + [10] * 5),
        (10, None, None, [5] + [1] * 5),
        (100, 40, None, [40] + [12] * 5),
        (100, None, 5, [50] + [5] * 10),
        (100, None, 20, [40] + [20] * 3),
        (100, 0, 10, [10] * 10),
        (3, 1, 1, [1, 1, 1]),
        (11, 4, 3, [4, 3, 3, 1]),
        (7, 7, None, [7]),
        (1, None, None, [1]),
        (4, None, 9, [4]),
    ],
)
def test_unset_task_sizes_are_derived(classes, first, increment, sizes):
    assert task_sizes(classes, first, increment) == sizes


def test_seed_1993_gives_the_order_of_the_field():
    order = class_order([str(k) for k in range(100)], "shuffled", 1993)
    assert " ".join(order[:10]) == "68 56 78 8 23 84 90 65 74 76"


@pytest.mark.parametrize(
    "text",
    [
        "sea lion\nant\nbee\n",
        "\ufeffsea lion \r\n\r\nant\r\nbee",
        "2 0 1",
        "2.000e+00\r0.000e+00\r1.000e+00",
        "sep=,\nOur order,,\n2,0,1",
        "class\nsea lion\nant\nbee",
        "[2, 0, 1]",
        '[\n "sea lion",\n "ant",\n "bee"\n]',
        "sea lion;ant;bee;",
        'class,note\nsea lion,checked\nant\nbee,"twice, by Ann"',
        ",class,task\n0,sea lion,0\n1,ant,0\n2,bee,1",
    ],
)
def test_a_class_order_file_may_hold_names_or_numbers(tmp_path, text):
    (tmp_path / "order").write_text(text)
    order = class_order(["ant", "bee", "sea lion"], str(tmp_path / "order"), 0)
    assert order == ["sea lion", "ant", "bee"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a b", "lacks 'c'"),
        ("a b c a", "repeats 'a'"),
        ("a b x", "unknown.*'x'"),
        ("a,2\nb,0\nc,1", "several columns"),
        ("c\na\nb\nc", "repeats 'c'"),
    ],
)
def test_a_class_order_file_must_list_each_class_once(tmp_path, text, message):
    (tmp_path / "order").write_text(text)
    with pytest.raises(FecamError, match=message):
        class_order(["a", "b", "c"], str(tmp_path / "order"), 0)


def test_shots_follow_the_seed_and_leave_the_base_task_whole():
    train = listing(4, 20)

    def drawn(seed):
        tasks, _ = plan_tasks(train, Settings(shots=3, seed=seed, class_order="natural"))
        assert len(train.rows(tasks[0], "c0")) == 20
        return train.rows(tasks[-1], "c3").tolist()

    assert len(drawn(1)) == 3
    assert drawn(1) == drawn(1) != drawn(2)


def test_the_fields_lists_of_paths_give_the_later_tasks(shared):
    folder = shared / "data/lists/index_list/cub200"
    lines = [
        line for n in range(2, 12) for line in (folder / f"session_{n}.txt").read_text().split()
    ]
    ids = [f"images/base/{k}.jpg" for k in range(5)] + [line.split("/", 1)[1] for line in lines]
    tasks, resolved = plan_tasks(listing(101, 5, ids), Settings(shot_lists=str(folder)))
    assert (len(tasks), resolved.init_cls, resolved.increment) == (11, 1, 10)
    assert tasks[-1].shots["c100"] == ids[-5:]  # session_10 sorts before session_2 as text


def test_lists_of_row_numbers_are_refused_for_another_row_order(shared):
    settings = Settings(shot_lists=str(shared / "data/lists/index_list/cifar100"))
    with pytest.raises(FecamError, match="official row order"):
        plan_tasks(listing(100, 500), settings)
