"""Stage 2 for features that were computed elsewhere."""

import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fecam_cli.data.npz import Imported, read_npz
from fecam_cli.records import Source, digest
from fecam_cli.stages.request import Request
from fecam_cli.store.features import (
    BLOCK_ROWS,
    Features,
    FeaturesHeader,
    Samples,
    read_store_header,
    write_store,
)
from fecam_cli.store.files import sole_writer
from fecam_cli.store.parts import Parts

log = logging.getLogger(__name__)


def _identity(data: Imported) -> str:
    arrays = [*data.features.values(), *data.labels.values(), *data.domains.values()]
    sums = [hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for array in arrays]
    return digest(data.class_names, data.domain_names, sums)


def _split(data: Imported, name: str) -> tuple[Samples, Iterator[Features]]:
    features, order = data.features[name], np.arange(len(data.labels[name]))
    ids = order.astype(f"S{len(str(len(order)))}")
    samples = Samples(ids=ids, labels=data.labels[name], domains=data.domains.get(name))
    order = samples.grouped() if name == "train" else order
    blocks = (features[order[i : i + BLOCK_ROWS]] for i in range(0, len(order), BLOCK_ROWS))
    return samples.take(order), blocks


def import_features(request: Request, file: Path) -> None:
    data, folder = read_npz(file), request.features()
    identity = _identity(data)
    source = Source(
        dataset=file.name,
        samples=identity,
        sizes={name: len(labels) for name, labels in data.labels.items()},
        width=data.features["train"].shape[1],
        non_negative=all(features.min() >= 0 for features in data.features.values()),
        label_type=data.label_type,
    )
    header = FeaturesHeader(
        identity=identity,
        given={},
        settings={},
        source=source,
        class_names=data.class_names,
        domain_names=data.domain_names,
    )
    with sole_writer(request.run.root), sole_writer(folder):
        old = request.existing(folder, read_store_header)
        if old and old.identity == identity and not request.redo:
            log.info("%s is current", folder)
            return
        if old and old.identity != identity:
            request.allow_changes(folder, [f"it holds other features: {old.source.describe()}"])
        write_store(folder, header, {name: _split(data, name) for name in data.features})
        Parts(folder).discard()
    log.info(
        "Wrote %s: %s training and %s test samples of width %d",
        folder,
        *(f"{size:,}" for size in source.sizes.values()),
        source.width,
    )
