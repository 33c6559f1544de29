"""Let heat spread through a plate, by a stencil that assigns to slices.

The loop is unrolled, and its halos add up. So each chunk goes through all of the steps on the
device, and the plate crosses once each way.

    python examples/heat.py
"""

import numpy as np

import residency as rs


@rs.pipeline
def diffuse(plate, steps=20, rate=0.2):
    u = plate.copy()
    for _ in range(steps):
        neighbours = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] += rate * (neighbours - 4 * u[1:-1, 1:-1])
        u[:, 0] = u[:, 1]  # The left edge is insulated.
    return u


def inputs():
    plate = np.full((1024, 256), 20, np.float32)
    plate[400:600, :10] = 100
    return (plate,)


def check(result, plate):
    """Against the plain function."""
    np.testing.assert_allclose(result, diffuse.__wrapped__(plate), rtol=1e-5, strict=True)
    return f"The plate matches NumPy's. {np.count_nonzero(result > 21)} cells are warm."


if __name__ == "__main__":
    start = inputs()
    print(check(diffuse(*start), *start), diffuse.compare(*start), sep="\n\n")
