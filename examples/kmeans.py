"""Cluster points by k-means, until the centres stop moving.

The points go up once. Each test of convergence brings one boolean down.

    python examples/kmeans.py

The points are simulated: overlapping clouds in 8 dimensions.
"""

import residency as rs
import residency.numpy as np


@rs.pipeline
def kmeans(points, k=6, tolerance=1e-3):
    centres = points[:k]
    while True:
        distances = ((points[:, None] - centres) ** 2).sum(axis=2)
        labels = distances.argmin(axis=1)
        members = (labels == np.arange(k)[:, None]).astype(points.dtype)
        centres, previous = members @ points / members.sum(axis=1, keepdims=True), centres
        if np.linalg.norm(centres - previous) < tolerance:
            return centres, labels


def inputs(count=20_000):
    rng = np.random.default_rng(0)
    means = rng.normal(0, 1.5, (6, 8))
    return (means[np.arange(count) % 6] + rng.normal(0, 1, (count, 8)),)


def check(result, points):
    """Against the plain function."""
    centres, labels = kmeans.__wrapped__(points)
    np.testing.assert_allclose(result[0], centres, strict=True)
    np.testing.assert_array_equal(result[1], labels, strict=True)
    return f"The clusters match NumPy's. Their sizes are {np.bincount(labels).tolist()}."


if __name__ == "__main__":
    cloud = inputs()
    print(check(kmeans(*cloud), *cloud), kmeans.compare(*cloud), sep="\n\n")
