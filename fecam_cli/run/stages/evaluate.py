"""The stage `evaluate`: from the classifier and the test split to `results.json`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fecam_cli.data.leaks import copies_of_training_images
from fecam_cli.errors import FecamError, MissingInputError
from fecam_cli.evaluation import provenance
from fecam_cli.evaluation.caveats import skipped_images, with_warnings
from fecam_cli.evaluation.replay import Evaluation, warn_of_unlearned_classes
from fecam_cli.report.measures import percent
from fecam_cli.report.results import Published, Result
from fecam_cli.run.context import Context
from fecam_cli.run.files import no_classifier
from fecam_cli.run.outputs import (
    Drawing,
    forgotten_in,
    is_page_outdated,
    publish_evaluation,
    read_saved_result,
    saving_distances,
)
from fecam_cli.run.protocol import choose_formula
from fecam_cli.run.stages.state import Condition, State, command_line, judged
from fecam_cli.store.stats import StatsHeader


def header_to_score(context: Context) -> StatsHeader:
    """Return the classifier's header as it was fitted, or as this command's flags change it."""
    fitted, flags = context.files.require_header(), context.own_flags.only("classifier")
    if not flags.given():
        return fitted
    chosen = choose_formula(context.config, fitted, fitted.source.non_negative)
    if not chosen.formula.can_use(fitted.space):
        cause = f"the statistics that the classifier keeps do not serve {flags.as_flags()}"
        raise MissingInputError(cause, stage="fit")
    return chosen.applied_to(fitted)


def _identity(header: StatsHeader) -> dict[str, str]:
    return provenance.identity(header.source, header.identity, header.features or "")


def _published(context: Context, header: StatsHeader) -> Published | None:
    """Return the paper's figure for the run's preset, with what keeps it from being comparable."""
    notes = []
    if header.edited:
        notes.append("classes were added or forgotten")
    if header.pending:
        notes.append("not all tasks are fitted")
    preset = context.asked.preset or header.settings.get("preset")
    return provenance.published(
        preset, header.source, header.settings, header.formula.method, header.formula, notes
    )


def _saved_result(context: Context, header: StatsHeader) -> Result | None:
    """Return the result in `results.json`, if it is that of this classifier on the test split."""
    saved = read_saved_result(context.directory)
    expected = _identity(header), _published(context, header)
    return saved if saved and (saved.identity, saved.published) == expected else None


def _summary(saved: Result | None, stats: StatsHeader | None) -> str | None:
    if saved is None:
        return None
    if stats is None or saved.identity.get("statistics") != stats.identity:
        return "the results are of another classifier"
    summary = f"last accuracy {percent(saved.last_accuracy)} on {saved.dataset}"
    return summary if saved.last_only else f"{summary}, average {percent(saved.average_accuracy)}"


def state(context: Context) -> State:
    """Return the state of the results."""
    start = State(
        output=context.directory.results,
        command=command_line("evaluate --report", context.flags.only("run")),
        summary=_summary(read_saved_result(context.directory), context.files.stats),
    )
    return judged(start, partial(_judge, context))


def _judge(context: Context, state: State) -> State:
    files, directory = context.files, context.directory
    if files.stats is None:
        raise MissingInputError(no_classifier(directory).cause, stage="fit")
    header = header_to_score(context)
    if header.features is None and not files.has_store_files:
        obstacle = FecamError(
            "this classifier has no test images of its own",
            "name a folder with a folder of photos for each class, as in `fecam evaluate FOLDER`",
        )
        return replace(state, condition="unused", obstacle=obstacle)
    if files.store is None:
        raise files.missing_store()
    if files.is_fitted_on_other_features:
        raise MissingInputError(
            f"{directory.stats} was fitted on other features ({header.source.describe()}) than "
            f"those in {files.store_folder} ({files.store.header.source.describe()})",
            stage="fit",
        )
    if files.store.test.samples.by_class.keys().isdisjoint(header.class_names):
        raise FecamError("no test sample is of a fitted class", "use `fecam evaluate FOLDER`")

    saved = _saved_result(context, header)
    if saved is None:
        condition: Condition = "stale" if state.summary else "missing"
        return replace(state, condition=condition)
    if saved.last_only:
        return replace(state, condition="unfinished", reasons=["only the last step is scored"])
    if is_page_outdated(directory, header):
        reason = f"{directory.report.name} is of another classifier"
        return replace(state, condition="stale", reasons=[reason])
    return replace(state, condition="current")


def build(
    context: Context,
    drawing: Drawing,
    warnings: Sequence[str],
    distances: Path | None = None,
    last_only: bool = False,
    rescore: bool = True,
) -> Result:
    """Score the test split after each task, and write the result unless it is there already.

    `warnings` are those of the whole command, as they are being collected. Without `rescore`, a
    result that is there is trusted, and no features are read.
    """
    header = header_to_score(context)
    saved = None if context.rebuild else _saved_result(context, header)
    if saved and saved.last_only:
        saved = None
    scored = saved
    if scored is None or rescore:
        scored = _score(context, header, distances, last_only)
    warnings = [*warnings, *skipped_images(context.files.require_store().header)]
    is_forgotten = forgotten_in(context.files)
    scored = with_warnings(scored, warnings, is_forgotten)
    # A saved result stays, though it may name other versions and paths than a new one would.
    shown = with_warnings(saved, warnings, is_forgotten) if saved else scored
    publish_evaluation(context, shown, drawing, is_new=saved is None)
    return scored if last_only else saved or scored


def _score(
    context: Context, header: StatsHeader, distances: Path | None, last_only: bool
) -> Result:
    store = context.files.require_store()
    classifier = context.files.require_stats().classifier.with_formula(header.formula)
    test = store.test.samples
    warn_of_unlearned_classes(test, header.tasks + header.pending)
    added = [each.fingerprints for each in classifier.summaries.values()] if header.edited else []
    fit = f"fit --task {len(header.tasks) - 1}" if header.pending else "fit"
    evaluate = "fecam evaluate --last --report" if last_only else "fecam evaluate --report"
    fields = provenance.shared_fields(header.source, header.settings, fit, store.header.versions)
    fields |= {
        # After `add` or `forget`, the settings alone no longer say how the classifier was made.
        "commands": [] if header.edited else [*fields["commands"], evaluate],
        "identity": _identity(header),
        "published": _published(context, header),
        "pending_tasks": len(header.pending),
        "copies": copies_of_training_images(store.train.samples, test, header.tasks, added),
    }
    evaluation = Evaluation(header.tasks, test, store.test.features, classifier.feature_dim)
    backend = evaluation.backend(context.asked.device)
    with saving_distances(distances, classifier.names, test) as watchers:
        return evaluation.score_classifier(classifier, backend, watchers, last_only, **fields)
