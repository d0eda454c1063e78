"""`remove`: unlearn some images of one class."""

import logging
from collections import Counter

import numpy as np

from fecam_cli.data.samples import Samples
from fecam_cli.errors import FecamError, counted, some
from fecam_cli.features.embedding import embed_samples
from fecam_cli.features.encoders import exact_encoder
from fecam_cli.features.loading import require_network
from fecam_cli.run.class_names import existing_class
from fecam_cli.run.editing import commit, warn_if_inexact
from fecam_cli.run.plan import plan_to_write
from fecam_cli.run.request import Request

log = logging.getLogger(__name__)


def remove(request: Request, label: str, images: Samples) -> None:
    with plan_to_write(request, lambda blank: blank.held.require_stats()) as plan:
        stats = plan.held.require_stats()
        old, network = stats.classifier, require_network(stats.header.source.network)
        name = existing_class(label, old.names)
        found, features = embed_samples(
            images, exact_encoder(network, request.places, request.settings), request.settings
        )
        fingerprints, known = np.asarray(found.fingerprints), old.summary(name).fingerprints
        if (foreign := ~np.isin(fingerprints, known)).any():
            owners = [
                n
                for n in old.names
                if np.isin(fingerprints[foreign], old.summary(n).fingerprints).any()
            ]
            hint = (
                f"look in {some(owners)}" if owners else "leave out what it never had, or has lost"
            )
            raise FecamError(
                f"'{name}' does not have {some(found.ids_of(np.flatnonzero(foreign)))}, so nothing "
                f"was removed: {hint}"
            )
        # A data set may have held an image twice, and it may be named twice here.
        times, first = Counter(known.tolist()), np.unique(fingerprints, return_index=True)[1]
        rows = np.repeat(first, [times[each] for each in fingerprints[first].tolist()])
        new = old.unlearn(name, features[rows], fingerprints[rows])
        if not new.names:
            raise FecamError("those are all the images of the only class: use `forget` to end it")
        warn_if_inexact(stats, [name] * (name in new.appearances))
        if network.precision.endswith("16") and name in new.appearances:
            log.warning(
                "the result is approximate, as features in %s vary a little", network.precision
            )
        if name not in new.appearances:
            log.info("'%s' has no image left, so it goes", name)
        step = f"the removing of {counted(len(rows), 'image')} from '{name}'"
        emptied = {} if name in new.appearances else {name: []}
        commit(plan.held, new, step, [name], former_names=emptied | stats.header.former_names)
        if network.trained_on and name in network.trained_on.classes:
            log.info("The backbone keeps what it may have learned from those images")
