"""The table of methods. Each turns stored moments into a classifier, and needs nothing else."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fecam_cli.methods import per_class, pooled
from fecam_cli.methods.backend import NUMPY, Backend, in_groups
from fecam_cli.methods.common import common_whitening
from fecam_cli.methods.formula import Formula
from fecam_cli.methods.model import Classifier, ClassModel
from fecam_cli.methods.moments import History, Moments
from fecam_cli.methods.per_class import Named
from fecam_cli.methods.transforms import prototype

GroupFit = Callable[[Sequence[Named]], list[ClassModel]]


@dataclass(frozen=True)
class _Job:
    formula: Formula
    history: History
    names: Sequence[str]
    backend: Backend

    def by_group(self, fit: GroupFit) -> Iterator[ClassModel]:
        width = self.history.width
        named = ((name, self.history.merged(name, self.formula.merge)) for name in self.names)
        for models in self.backend.map(
            fit, in_groups(named, self.backend.group_size(width)), width
        ):
            yield from models

    def by_class(self, fit: Callable[[Moments, Formula], ClassModel]) -> Iterator[ClassModel]:
        return self.by_group(lambda group: [fit(moments, self.formula) for _, moments in group])


def _fecam(job: _Job) -> Classifier:
    models = job.by_group(lambda group: per_class.fecam(group, job.formula, job.backend))
    return Classifier(job.formula, models)


def _common(job: _Job) -> Classifier:
    models = job.by_class(lambda m, f: ClassModel(prototype=prototype(m.mean, f), shared=1.0))
    return Classifier(job.formula, models, common_whitening(job.history, job.formula))


def _diagonal(job: _Job) -> Classifier:
    return Classifier(job.formula, job.by_class(per_class.diagonal))


def _pooled(job: _Job) -> Classifier:
    prior = pooled.learn_prior(job.history, job.formula.merge)
    models = job.by_group(lambda group: pooled.fit(group, prior, job.backend))
    return Classifier(job.formula, models, prior.whitening)


def _ncm(job: _Job) -> Classifier:
    return Classifier(job.formula, job.by_class(per_class.nearest_mean))


@dataclass(frozen=True)
class Method:
    derive: Callable[[_Job], Classifier]
    local: bool  # a class's model depends on that class alone, so new classes leave it as it is


METHODS = {
    "fecam": Method(_fecam, local=True),
    "fecam-common": Method(_common, local=False),
    "fecam-diagonal": Method(_diagonal, local=True),
    "fecam-pooled": Method(_pooled, local=False),
    "ncm": Method(_ncm, local=True),
}


def derive(
    formula: Formula, history: History, backend: Backend = NUMPY, names: Sequence[str] | None = None
) -> Classifier:
    """The classifier after this history, with a stream of models for `names` or for all."""
    job = _Job(formula, history, history.names if names is None else names, backend)
    return METHODS[formula.method].derive(job)
