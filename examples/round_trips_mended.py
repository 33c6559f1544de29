"""The functions of round_trips.py, unchanged, as one pipeline: 2 crossings in the place of 10."""

import numpy as np
from round_trips import center, compress, root, scale, signal, squash

import residency as rs


@rs.pipeline
def process(x):
    return center(squash(compress(root(scale(x)))))


if __name__ == "__main__":
    x = signal()
    np.testing.assert_allclose(process(x), process.__wrapped__(x), atol=1e-5)
    print("The results match NumPy's.\n")
    print(process.compare(x))
    # In a test, this keeps the round trips from coming back. It needs no GPU.
    rs.testing.assert_crossings(process, x[:1000], at_most=2)
