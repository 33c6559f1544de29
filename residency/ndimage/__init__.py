"""SciPy's image filters as ready kernels, which work out their own halos. They need SciPy."""

from residency.ndimage.filters import (
    binary_dilation,
    binary_erosion,
    convolve,
    correlate,
    gaussian_filter,
    grey_dilation,
    grey_erosion,
    laplace,
    maximum_filter,
    median_filter,
    minimum_filter,
    sobel,
    uniform_filter,
)

__all__ = [
    "binary_dilation",
    "binary_erosion",
    "convolve",
    "correlate",
    "gaussian_filter",
    "grey_dilation",
    "grey_erosion",
    "laplace",
    "maximum_filter",
    "median_filter",
    "minimum_filter",
    "sobel",
    "uniform_filter",
]
