"""Which of the logged warnings go with a result."""

import logging
from concurrent.futures import ThreadPoolExecutor

from fecam_cli.evaluation.caveats import collecting_warnings, with_warnings
from tests.report.samples import result

log = logging.getLogger("fecam_cli.any_module")


def test_warnings_of_the_machine_and_plain_notes_are_not_of_the_result(monkeypatch):
    monkeypatch.setattr(log.parent, "propagate", False)  # xdist cannot pass on a stray byte
    with collecting_warnings() as warnings:
        logging.getLogger("fecam_cli.gpus").warning("running on the CPU")
        log.info("Reading")
        log.warning("left out %s", "caf\udce9")
    log.warning("too late")
    assert warnings == [r"left out caf\udce9"]


def test_the_warnings_of_its_workers_count_and_those_of_other_calls_do_not():
    def another_call():
        with collecting_warnings():
            log.warning("of another call")

    with ThreadPoolExecutor(1) as earlier:
        earlier.submit(int).result()
        with collecting_warnings() as warnings, ThreadPoolExecutor(1) as workers:
            earlier.submit(log.warning, "of another thread").result()
            workers.submit(another_call).result()
            workers.submit(log.warning, "of a worker").result()
    assert warnings == ["of a worker"]


def test_a_warning_keeps_no_name_of_a_forgotten_class():
    warning = "the run's classes 'ant', 'o'possum' lack data/o'possum/0.png"
    (kept,) = with_warnings(result(), [warning, warning], "o'possum".__eq__).warnings
    assert kept == "the run's classes 'ant', '(forgotten)' lack data/(forgotten)/0.png"
