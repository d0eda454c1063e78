"""`rename`: give a class another name, or merge it into another class."""

import logging

from fecam_cli.errors import FecamError
from fecam_cli.records import hidden_name
from fecam_cli.run.class_names import class_to_teach, existing_class
from fecam_cli.run.editing import commit, warn_if_inexact
from fecam_cli.run.joining import joined, overlapping
from fecam_cli.run.plan import plan_to_write
from fecam_cli.run.request import Request

log = logging.getLogger(__name__)


def rename(request: Request, typed: str, wanted: str) -> None:
    with plan_to_write(request, lambda blank: blank.held.require_stats()) as plan:
        stats = plan.held.require_stats()
        classifier, new = stats.classifier, class_to_teach(wanted, stats.classifier.names)
        if stats.header.source.label_type != "str":
            raise FecamError("this classifier's labels are numbers, which cannot be renamed")
        old = existing_class(typed, classifier.names)
        inexact = old in stats.header.approximate
        former = dict(stats.header.former_names)
        former[new] = sorted({*former.get(new, ()), *former.pop(old, ()), hidden_name(old)})
        if new == old:
            log.info("'%s' has that name already", old)
        elif new not in classifier.appearances:
            renamed = classifier.replace_class(old, new, classifier.summary(old))
            commit(
                plan.held,
                renamed,
                f"the renaming of '{old}' to '{new}'",
                [old, new],
                [new] * inexact,
                former,
            )
        elif request.force:
            warn_if_inexact(stats, [new])
            rest, moving = classifier.forget([old]), {new: classifier.summary(old)}
            inexact |= bool(overlapping(rest, moving))
            step = f"the merging of '{old}' into '{new}'"
            commit(plan.held, joined(rest, moving), step, [old, new], [new] * inexact, former)
        else:
            raise FecamError(
                f"there is a class '{new}' already: add --force to merge '{old}' into it"
            )
