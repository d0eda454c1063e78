"""The paper's look at the features: how the base classes differ from the new ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

Floats = NDArray[np.floating[Any]]

# Distances in the leading components keep the neighbourhoods, and are much quicker to search.
COMPONENTS = 50
FEWEST_ROWS = 4  # a smaller sample has no neighbourhoods to draw


@dataclass(frozen=True, kw_only=True)
class Analyses:
    """The spectra and the t-SNE maps of a sample of N training features."""

    names: Sequence[str]
    labels: NDArray[np.integer[Any]]  # (N,) positions in `names`
    is_base: NDArray[np.bool_]  # (N,)
    base_spectrum: Floats  # falling; empty where no such class has two rows
    new_spectrum: Floats
    raw_map: Floats | None  # (N, 2) by t-SNE; None for too few different rows
    tukey_map: Floats | None  # None for signed features too


def mean_spectrum(features: Floats, labels: NDArray[np.integer[Any]]) -> Floats:
    """Return the mean over classes of the singular values of (X − μ) / √(n − 1).

    The divisor puts classes of different sizes on one scale. Beyond its rank, a class counts as 0.
    """
    classes = [features[labels == label].astype(np.float64) for label in np.unique(labels)]
    spectra = [
        np.linalg.svdvals(rows - rows.mean(axis=0))[: len(rows) - 1] / np.sqrt(len(rows) - 1)
        for rows in classes
        if len(rows) > 1
    ]
    total = np.zeros(max(map(len, spectra), default=0))
    for spectrum in spectra:
        total[: len(spectrum)] += spectrum
    return total / max(len(spectra), 1)


def tsne(features: Floats) -> Floats | None:
    """Map features (N, D) to (N, 2) with a fixed seed; None if too few of them differ."""
    # scikit-learn takes a second to load, which a report without analyses should not pay.
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    if len(features) < FEWEST_ROWS or (features == features[0]).all():
        return None
    centred = features - features.mean(axis=0, dtype=np.float64)
    scaled = centred / np.abs(centred).max()  # t-SNE squares distances in float32
    reduced = PCA(min(COMPONENTS, *scaled.shape), random_state=0).fit_transform(scaled)
    embedder = TSNE(
        perplexity=min(30, (len(features) - 1) / 3),
        init="pca" if reduced.shape[1] > 1 else "random",
        max_iter=500,
        random_state=0,
    )
    # Its threads sum in no fixed order, and on a busy machine they mostly wait for each other.
    with threadpool_limits(1):
        return embedder.fit_transform(reduced)


def analyse(
    raw: Floats,
    transformed: Floats | None,
    labels: NDArray[np.integer[Any]],
    is_base: NDArray[np.bool_],
    names: Sequence[str],
) -> Analyses:
    """Return the spectra and the t-SNE maps of a sample of training features, (N, D).

    `transformed` is the same rows after Tukey's transform, or `None` for signed features.
    """
    return Analyses(
        names=names,
        labels=labels,
        is_base=is_base,
        base_spectrum=mean_spectrum(raw[is_base], labels[is_base]),
        new_spectrum=mean_spectrum(raw[~is_base], labels[~is_base]),
        raw_map=tsne(raw),
        tukey_map=None if transformed is None else tsne(transformed),
    )
