"""The filters, with SciPy's names and arguments. `scipy.ndimage` documents each."""

from typing import Any

from residency.ndimage.ready import Filter, run

__all__ = [
    *("binary_dilation", "binary_erosion", "convolve", "correlate", "gaussian_filter"),
    *("grey_dilation", "grey_erosion", "laplace", "maximum_filter", "median_filter"),
    *("minimum_filter", "prewitt", "sobel", "uniform_filter"),
]


@Filter
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    """A Gaussian blur, or one of its derivatives."""
    return run("gaussian_filter", locals())


@Filter
def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The mean over a box."""
    return run("uniform_filter", locals())


@Filter
def sobel(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> Any:
    """The Sobel derivative along an axis."""
    return run("sobel", locals())


@Filter
def prewitt(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> Any:
    """The Prewitt derivative along an axis."""
    return run("prewitt", locals())


@Filter
def laplace(
    input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None
) -> Any:
    """The sum of the second differences."""
    return run("laplace", locals())


@Filter
def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The correlation with an array of weights."""
    return run("correlate", locals())


@Filter
def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The convolution with an array of weights."""
    return run("convolve", locals())


@Filter
def median_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The median over a box or a footprint."""
    return run("median_filter", locals())


@Filter
def minimum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The minimum over a box or a footprint."""
    return run("minimum_filter", locals())


@Filter
def maximum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """The maximum over a box or a footprint."""
    return run("maximum_filter", locals())


@Filter
def grey_erosion(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Greyscale erosion."""
    return run("grey_erosion", locals())


@Filter
def grey_dilation(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Greyscale dilation."""
    return run("grey_dilation", locals())


@Filter
def binary_erosion(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: Any = 0,
    origin: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Any:
    """Binary erosion. With `iterations` below 1 it repeats until nothing changes, uncut."""
    return run("binary_erosion", locals())


@Filter
def binary_dilation(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: Any = 0,
    origin: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Any:
    """Binary dilation. With `iterations` below 1 it repeats until nothing changes, uncut."""
    return run("binary_dilation", locals())
