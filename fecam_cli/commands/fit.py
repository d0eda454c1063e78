"""`fit`: bring the classifier up to date, reading only the features of the tasks that are new."""

import logging
from collections import Counter
from dataclasses import replace

from fecam_cli.classifier.backend import fitting_backend
from fecam_cli.data.tasks import seed_matters
from fecam_cli.run.plan import plan_to_write
from fecam_cli.run.protocol import learn_tasks, warn_of_class_sizes
from fecam_cli.run.request import Request
from fecam_cli.settings import Settings
from fecam_cli.store.stats import write_stats

log = logging.getLogger(__name__)


def fit(request: Request) -> None:
    with plan_to_write(request, lambda blank: blank.fit.check()) as plan:
        held, stage = plan.held, plan.fit
        if not stage.begin():
            return
        goal, done = stage.goal, len(stage.start.tasks)
        stage.chosen.announce(held.stats, goal.source.non_negative)
        if request.flags.seed is not None and not seed_matters(Settings.recorded(goal.settings)):
            log.warning("--seed does not change these tasks: add --class-order shuffled")
        old = classifier = goal.empty_classifier()
        if stage.keeps_added or not stage.is_anew:
            old = held.require_stats().classifier
        if not stage.is_anew:
            classifier = old.until(len(goal.tasks) - 1).with_formula(goal.formula)
            if request.redo:
                classifier = replace(classifier, models={})
            classifier.verify()

        store = plan.extract.require() if goal.tasks[done:] else held.store
        sizes = Counter[str]()
        for task in goal.tasks:
            sizes.update({n: len(store.train.samples.rows(task, n)) for n in task.classes if store})
        backend = fitting_backend(
            request.settings.device, sizes.total(), len(goal.class_names), goal.source.width
        )
        if store:
            classifier = learn_tasks(
                classifier, store.train, goal.tasks[done:], backend, old.taught
            )
        if stage.is_anew:
            classifier = classifier.copy_added_from(old)

        loss = stage.verdict.loss
        with held.changing(loss and f"the fit that dropped {loss}") as change:
            if stage.damage:  # it may hold added classes, which an expert could still save
                change.link(stage.output, kept := request.run.earlier_results / "damaged-stats.h5")
                log.info("Keeping the damaged file as %s", kept)
            header = write_stats(change.stage(request.run.stats), goal, classifier, backend)
    log.info("Wrote %s: %s", request.run.stats, header.describe())
    if sizes and not goal.edited:
        warn_of_class_sizes(goal.formula, sizes, goal.source.width)
