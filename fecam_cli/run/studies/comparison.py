"""Scoring some rows for one class order or several, and keeping each as it is finished."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from fecam_cli import machine
from fecam_cli.command_settings import SEVERAL_SEEDS
from fecam_cli.errors import FecamError, RowError
from fecam_cli.evaluation.caveats import collecting_warnings, skipped_images, with_warnings
from fecam_cli.evaluation.metrics import over_seeds
from fecam_cli.report.results import Result
from fecam_cli.run.context import Context
from fecam_cli.run.outputs import Drawing, forgotten_in, publish, to_json
from fecam_cli.run.studies.class_order import ClassOrder, agreed
from fecam_cli.run.studies.kept_rows import KeptRows, row_name
from fecam_cli.store.files import explained_writing, locked, remove
from fecam_cli.store.forgotten import read_forgotten
from fecam_cli.store.transaction import sole_writer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    """One method on one class order, before it is scored."""

    fields: dict[str, Any]  # of its result: those that say which experiment it is
    stamp: str  # a digest of the inputs and the code, whose change outdates a kept result
    score: Callable[[], Result]
    is_training: bool = False  # so all of torchrun's processes take part


def method_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a method's own settings as a result records them, apart from the command's."""
    return msgspec.json.decode(msgspec.json.encode({f"method.{k}": v for k, v in values.items()}))


def check_nothing_was_forgotten(context: Context) -> None:
    """Raise an error if results would bring back a class that was forgotten since the start."""
    if read_forgotten(context.directory.forgotten).erased != context.files.forgotten.erased:
        raise FecamError("a class was forgotten meanwhile", "run the command again")


@contextmanager
def _joined(context: Context) -> Iterator[None]:
    """Join torchrun's other processes, if there are any."""
    if machine.world_size() == 1:
        yield
        return
    from fecam_cli.training.job import in_process_group  # torch takes seconds to import

    with in_process_group(context.asked, nullcontext()):
        yield


def _result_of(context: Context, kept: KeptRows, row: Row, place: str) -> Result | None:
    """Return a row's result, which is kept or else scored now, in the first process."""
    name, label, is_first = (
        row_name(kept.study, row.fields),
        row.fields["label"],
        not machine.rank(),
    )
    state = context.directory.state_of_row(name)
    # A second job for the same training waits, and then finds it finished.
    with locked(state.with_suffix(".lock")) if row.is_training and is_first else nullcontext():
        result = None if context.rebuild else kept.get(name, row.stamp)
        if context.rebuild and is_first:
            with explained_writing(state):
                remove(state)
        if agreed(result is not None):
            log.info("Keeping the finished %s (%s)", label, place)
        elif is_first or row.is_training:
            log.info("Scoring %s (%s)", label, place)
            with collecting_warnings() as warnings:  # kept with the row, which is not scored again
                result = row.score()
            result = with_warnings(result, warnings, forgotten_in(context.files))
        if result is None or not is_first:
            return None
        result = replace(result, **row.fields)
        with sole_writer(context.directory.root):
            check_nothing_was_forgotten(context)
            kept.keep(name, row.stamp, result)
        with suppress(OSError):  # the row is safe, and the next command tries again
            remove(state)
    return result


def run_comparison(
    context: Context,
    study: str,
    orders: Sequence[ClassOrder],
    list_rows: Callable[[ClassOrder], Sequence[Callable[[], Row]]],
    drawing: Drawing,
) -> list[Result]:
    """Score each row for each class order, and write the results of the command `study`.

    Only the first of torchrun's processes returns them.
    """
    directory, kept = context.directory, KeptRows(context.directory, study)
    has_seeds = orders[0].seed is not None
    if has_seeds:
        SEVERAL_SEEDS.refuse(context.own_flags)
    drawing.check(context.files)
    check_nothing_was_forgotten(context)  # which also reads the record as it is at the start
    by_order: list[list[Result]] = []
    failures: list[RowError] = []
    with collecting_warnings() as warnings, ExitStack() as stack, _joined(context):
        for index, order in enumerate(map(stack.enter_context, orders)):
            rows, results = list_rows(order), []
            for number, row in enumerate(rows, index * len(rows) + 1):
                place = f"{number} of {len(rows) * len(orders)}"
                place = f"seed {order.seed}, {place}" if has_seeds else place
                try:
                    results.append(_result_of(context, kept, row(), place))
                except RowError as error:
                    log.info("Going on without that row: %s", error.cause)
                    failures.append(error)
            by_order.append(list(filter(None, results)))
        if failures:
            causes = "; ".join(dict.fromkeys(each.cause for each in failures))
            raise FecamError(causes, f"{failures[0].remedy}. All finished rows are kept")
        if machine.rank() > 0:
            return []
        joined = by_order[0]
        if any(result.tasks != joined[0].tasks for result in joined):
            log.warning(
                "the named store has other tasks than the images, so the rows differ in them"
            )
        if has_seeds:
            joined = [over_seeds(same_row) for same_row in zip(*by_order, strict=True)]
            _warn_of_seeds(orders, [results[0] for results in by_order])
        store, is_forgotten = orders[0].open_store, forgotten_in(context.files)
        if store:
            warnings += skipped_images(store.header)
        joined = [with_warnings(result, warnings, is_forgotten) for result in joined]
        json_file, page_file = directory.root / f"{study}.json", directory.root / f"{study}.html"
        drawing = replace(drawing, report=drawing.report or page_file.exists())
        page = drawing.draw(f"fecam {study} on {joined[0].dataset}", joined, store)
    with sole_writer(directory.root):
        check_nothing_was_forgotten(context)
        publish(context, {json_file: to_json(joined), page_file: page})
    return joined


def _warn_of_seeds(orders: Sequence[ClassOrder], results: Sequence[Result]) -> None:
    """Warn if several seeds change nothing, or if they may leak."""
    if len(orders) < 2:
        return
    store = orders[0].open_store
    network = store.header.source.network if store else None
    if len({result.order for result in results}) == 1 and not results[0].few_shot:
        log.warning("these seeds all give the same tasks: try --class-order shuffled")
    if network and network.has_unknown_training_data:
        log.warning(
            "if %s was trained on one seed's base classes, the other seeds' results leak",
            network.file,
        )
