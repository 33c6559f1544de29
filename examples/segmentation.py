"""Find and measure the galaxies in a real image: blur, threshold, label, tabulate.

The threshold depends on the whole image, so the blurred image waits on the device for its own
histogram. Labelling is SciPy's, on the CPU, and only the mask comes down for it.

    python examples/segmentation.py

The image is the Hubble eXtreme Deep Field (NASA, public domain), as scikit-image ships it.
"""

import numpy as np
import scipy.ndimage
from skimage import data, filters

import residency as rs
from residency import ndimage


def otsu(counts, edges):
    """The level that best separates a histogram into two classes."""
    centres = (edges[:-1] + edges[1:]) / 2
    below, mass = np.cumsum(counts), np.cumsum(counts * centres)
    separation = (mass[-1] * below[:-1] - mass[:-1] * below[-1]) ** 2
    return centres[np.argmax(separation / (below[:-1] * (below[-1] - below[:-1])))]


def measure(labels, count, rgb):
    objects = np.arange(1, count + 1)
    return {
        "area": scipy.ndimage.sum_labels(labels > 0, labels, objects),
        "centre": np.array(scipy.ndimage.center_of_mass(labels > 0, labels, objects)),
        "red": scipy.ndimage.mean(rgb[..., 0], labels, objects),
    }


@rs.pipeline
def find_objects(rgb):
    smooth = ndimage.gaussian_filter(rgb.sum(axis=-1, dtype=np.float32), sigma=2)
    mask = smooth > otsu(*np.histogram(smooth, bins=256))
    labels, count = scipy.ndimage.label(ndimage.binary_erosion(mask))
    return measure(labels, count, rgb)


def inputs():
    return (data.hubble_deep_field(),)


def check(table, rgb):
    """Against SciPy's filters and scikit-image's threshold."""
    smooth = scipy.ndimage.gaussian_filter(rgb.sum(axis=-1, dtype=np.float32), sigma=2)
    mask = scipy.ndimage.binary_erosion(smooth > filters.threshold_otsu(smooth))
    for column, expected in measure(*scipy.ndimage.label(mask), rgb).items():
        np.testing.assert_array_equal(table[column], expected, strict=True)
    area = table["area"]
    return (
        f"{len(area)} objects, the largest of {area.max():.0f} pixels. The table matches SciPy's."
    )


if __name__ == "__main__":
    image = inputs()
    print(check(find_objects(*image), *image), find_objects.compare(*image), sep="\n\n")
