"""The notes under a table of results: on seeds, bounds, copied images and published figures."""

from collections import defaultdict
from collections.abc import Sequence

from fecam_cli.errors import counted
from fecam_cli.report.measures import AVERAGE, LAST, QUOTED, name_of, percent
from fecam_cli.report.results import Published, Result, Spread


def _seeds_in_words(result: Result, spread: Spread) -> str:
    """Say what a mean is over, such as "3 class orders" or "3 seeds, which give 2"."""
    seeds = len(result.per_seed or spread.seeds)
    order = "domain order" if any(run.steps[0].domain for run in result.per_seed) else "class order"
    over = counted(seeds, order if spread.orders == seeds else "seed")
    if spread.orders == 1 < seeds:
        return f"{over}, which all give the same {order}"
    if spread.orders and spread.orders < seeds:
        return f"{over}, which give {counted(spread.orders, order)}"
    return over


def copies_note(result: Result) -> str:
    """Say how many test images are copies of training images."""
    tested = result.steps[-1].test_samples
    are = "is a copy of a training image" if result.copies == 1 else "are copies of training images"
    return f"{result.copies:,} of the {tested:,} test images {are}, which flatters the accuracy."


def notes_on(results: Sequence[Result], shown: str = "Mean ± standard deviation") -> list[str]:
    """Return the notes under a table of these results. `shown` says what a mean comes with."""
    measured = [result for result in results if not result.quoted_from]
    seeds = dict.fromkeys(_seeds_in_words(each, each.spread) for each in measured if each.spread)
    notes = [f"{shown} over {' or '.join(seeds)}."] if seeds else []
    notes += [copies_note(result) for result in measured if result.copies]
    if sources := dict.fromkeys(each.quoted_from for each in results if each.quoted_from):
        notes.append(f"{QUOTED} Published, and not measured here: {'; '.join(sources)}.")
    if any(result.bound for result in results):
        notes.append("An upper bound saw data that the protocol forbids: it is not a method.")
    notes += [
        f"Paper: as published for {result.published.benchmark}."
        for result in results
        if result.published and result.published.comparable
    ]
    return [*dict.fromkeys(notes), *_context_notes(results)]


def notes_on_fewer_seeds(results: Sequence[Result]) -> list[str]:
    """Return notes on the rows of each protocol that have fewer seeds than the others."""
    measured = [result for result in results if not result.quoted_from]
    most = max((len(result.runs) for result in measured), default=0)
    fewer = defaultdict(list)
    for result in measured:
        if len(result.runs) < most:
            fewer[result.protocol, len(result.runs)].append(name_of(result))
    return [
        f"Only {counted(seeds, 'seed')} in {protocol}: {', '.join(names)}."
        for (protocol, seeds), names in fewer.items()
    ]


def notes_on_schedule(results: Sequence[Result]) -> list[str]:
    """Return a note on the length of the base training, with which the learners' are scaled."""
    learners = [each for each in results if each.trains_network and " trained on " in each.backbone]
    epochs = sorted({each.settings["epochs"] for each in learners if "epochs" in each.settings})
    return [f"Epochs of the base training: {' or '.join(map(str, epochs))}."] if epochs else []


def _quoted_figures(result: Result, paper: Published) -> list[str]:
    """Return the paper's figures for a result's method in words, or else its only figure."""
    figures = [
        f"{measure.short.lower()} {percent(measure.published(result))}"
        for measure in (AVERAGE, LAST)
        if measure.published(result) is not None
    ]
    if figures:
        return [f"{name_of(result)} {', '.join(figures)}"]
    if len(paper.others) == 1:  # which is then the context of any method
        return [f"{name} {percent(figure)}" for name, figure in paper.others.items()]
    return []


def _context_notes(results: Sequence[Result]) -> list[str]:
    """Return notes with the published figures that may not stand beside ours, and why."""
    quotes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        paper = result.published
        if paper and not paper.comparable:
            reasons = "; ".join(reason.rstrip(".") for reason in paper.differences)
            quotes[paper.benchmark, reasons] += _quoted_figures(result, paper)
    notes = []
    for (benchmark, reasons), figures in quotes.items():
        if not figures:
            continue
        quoted = "; ".join(dict.fromkeys(figures))
        note = f"Context only, not comparable. The paper ({benchmark}) has: {quoted}."
        if reasons:
            note += f" This run differs: {reasons}."
        notes.append(note)
    return notes
