"""The methods as they are written down, slowly, for the fast code to be compared with."""

import numpy as np


def shrunk(sigma, gamma1, gamma2):
    identity = np.eye(len(sigma))
    v1, v2 = sigma[identity == 1].mean(), sigma[identity == 0].mean()
    return sigma + gamma1 * v1 * identity + gamma2 * v2 * (1 - identity)


def algorithm1(x, y, queries, power=0.5, gamma1=1, gamma2=1, normalize="correlation"):
    def tukey(values):
        return np.log(values) if power == 0 else values**power

    columns = []
    for label in np.unique(y):
        own = x[y == label].astype(np.float64)
        sigma = shrunk(np.cov(tukey(own), rowvar=False), gamma1, gamma2)
        if normalize == "correlation":
            sigma = sigma / np.sqrt(np.outer(np.diag(sigma), np.diag(sigma)))
        if normalize == "determinant":
            sigma = sigma / np.exp(np.linalg.slogdet(sigma)[1] / len(sigma))
        deltas = tukey(queries.astype(np.float64)) - tukey(own.mean(axis=0))
        inverse = np.linalg.pinv(sigma, rtol=1e-12, hermitian=True)
        columns.append([delta @ inverse @ delta for delta in deltas])
    return np.array(columns).T


def pooled(x, y, queries, rank=None):
    """docs/method.md, step by step, for features that are never negative."""
    t, identity = np.sqrt(x.astype(np.float64)), np.eye(x.shape[1])
    counts, means, scatters, rests = [], [], [], 0
    for label in np.unique(y):
        own = t[y == label]
        centre, energy = own.mean(axis=0), (own**2).sum(axis=1).mean()
        projection = identity - np.outer(centre, centre) / (centre @ centre)
        scatter = (own - centre).T @ (own - centre)
        widest = np.linalg.svd(own - centre)[2][:rank]
        kept = scatter @ widest.T @ widest
        rests += projection @ np.diag(np.diag(scatter - kept)) @ projection / energy
        counts.append(len(own))
        means.append(centre / np.sqrt(energy))
        scatters.append(projection @ kept @ projection / energy)

    width, freedom, between = len(identity), len(x) - 1, means - np.mean(means, axis=0)
    v = (sum(scatters) + rests + between.T @ between) / freedom
    a = v + (0.1 + 2 * width / freedom) * np.trace(v) / width * identity
    g = np.sum(means, axis=0) / (len(means) + 1)
    spread = np.mean([(m - g) @ np.linalg.solve(a, m - g) for m in means])
    separation = spread / (spread + np.trace(np.linalg.solve(a, v)))

    z = np.sqrt(queries.astype(np.float64))
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    columns = []
    for n, m, scatter in zip(counts, means, scatters, strict=True):
        c = a + 0.2 * scatter / (n + 50)
        prototype = g + (spread / ((m - g) @ np.linalg.solve(c, m - g))) ** (3 / 8) * (m - g)
        volume = np.linalg.det(np.linalg.solve(a, c)) ** (1.25 / width)
        precision = np.linalg.inv(c) * volume / (1 + 1.25 * separation / n ** (1 / 3))
        columns.append([delta @ precision @ delta for delta in z - prototype])
    return np.array(columns).T
