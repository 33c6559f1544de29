"""Separate the stains in a microscope image, and find where the antibody bound.

The image is scikit-image's immunohistochemistry sample: colonic glands, with haematoxylin in the
nuclei and DAB marking a protein. It is tiled here to the size of a small slide scan. The pipeline
branches, shares a value, and returns three results, and only its inputs and results cross.

    python examples/stain_separation.py [TILES]

It needs scikit-image. With no GPU, the plan and the comparison use the simulated device.
"""

import sys

import numpy as np
from skimage import color, data

import residency as rs


def optical_density(rgb):
    light = np.maximum(rgb.astype(np.float32) / 255, 1e-6)
    return np.log(light) / np.float32(np.log(1e-6))


def separate(density, unmixing):
    stains = np.maximum(density @ unmixing, 0)
    return stains[..., 0], stains[..., 2]


@rs.pipeline
def find_positive(rgb, unmixing, threshold=0.04):
    haematoxylin, dab = separate(optical_density(rgb), unmixing)
    positive = (dab > threshold) & (dab > haematoxylin)
    return {"haematoxylin": haematoxylin, "dab": dab, "positive": positive}


def main(tiles=4):
    slide = np.tile(data.immunohistochemistry(), (tiles, tiles, 1))
    unmixing = color.hed_from_rgb.astype(np.float32)

    result = find_positive(slide, unmixing)
    reference = color.rgb2hed(slide)
    np.testing.assert_allclose(result["haematoxylin"], reference[..., 0], atol=1e-5)
    np.testing.assert_allclose(result["dab"], reference[..., 2], atol=1e-5)
    print(f"{result['positive'].mean():.1%} of the slide is DAB-positive.")
    print("The stains match skimage.color.rgb2hed.\n")

    comparison = find_positive.compare(slide, unmixing)
    print(comparison["streamed"].plan, comparison, sep="\n\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
