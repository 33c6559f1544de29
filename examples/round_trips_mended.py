"""The functions of round_trips.py, unchanged, as one pipeline: 2 crossings in the place of 10."""

import numpy as np
import round_trips

import residency as rs

scale = rs.kernel(round_trips.scale, split=True)
root = rs.kernel(round_trips.root, split=True)
compress = rs.kernel(round_trips.compress, split=True)
squash = rs.kernel(round_trips.squash, split=True)
center = rs.kernel(round_trips.center, split=True)


@rs.pipeline
def process(x):
    return center(squash(compress(root(scale(x)))))


if __name__ == "__main__":
    x = round_trips.signal()
    np.testing.assert_allclose(process(x), process.__wrapped__(x), atol=1e-5)
    print("The results match NumPy's.\n")
    print(process.compare(x))
    # In a test, this keeps the round trips from coming back. It needs no GPU.
    rs.testing.assert_crossings(process, x[:1000], at_most=2)
