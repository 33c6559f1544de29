"""Reconstruct a volume from X-ray projections, by filtered back-projection.

Projections arrive one angle at a time, and each slice needs every angle. The plan finds that the
detector's rows are independent throughout, and cuts along them. The volume stays on the device
while the angles are added to it.

    python examples/tomography.py

The object is scikit-image's Shepp-Logan phantom, which fades from slice to slice.
"""

from skimage import data, transform

import residency as rs
import residency.numpy as np


def flat_field(frames, darks, flats):
    dark, flat = darks.mean(axis=0, dtype=np.float32), flats.mean(axis=0, dtype=np.float32)
    return -np.log(np.maximum((frames - dark) / (flat - dark), 1e-6))


def ramp_filter(sinograms):
    width = sinograms.shape[-1]
    ramp = np.fft.rfftfreq(2 * width).astype(np.float32)
    return np.fft.irfft(np.fft.rfft(sinograms, 2 * width) * ramp)[..., :width]


def back_project(sinograms, angles):
    _, rows, width = sinograms.shape
    offsets = np.arange(width, dtype=np.float32) - width // 2
    slices = np.zeros((rows, width, width), np.float32)
    for projection, angle in zip(sinograms, angles, strict=True):
        across = offsets * np.cos(angle) - offsets[:, None] * np.sin(angle) + width // 2
        across = np.clip(across, 0, width - 1)
        left = np.minimum(np.floor(across), width - 2)
        share, left = across - left, left.astype(np.int32)
        slices += projection[:, left] * (1 - share) + projection[:, left + 1] * share
    return slices * (np.pi / len(angles))


@rs.pipeline
def reconstruct(frames, darks, flats, angles):
    return back_project(ramp_filter(flat_field(frames, darks, flats)), angles)


def phantom(rows=32, width=96):
    section = transform.resize(data.shepp_logan_phantom(), (width, width)) / 20
    return np.linspace(1, 0.5, rows)[:, None, None] * section


def inputs(count=90):
    """A simulated scan: frames of uint16 counts, dark and flat frames, and the angles."""
    rng, degrees = np.random.default_rng(0), np.linspace(0, 180, count, endpoint=False)
    absorption = np.stack([transform.radon(each, degrees).T for each in phantom()], axis=1)
    beam = rng.uniform(30_000, 40_000, absorption.shape[1:])
    exposures = beam * np.exp(-absorption), np.stack([0 * beam] * 8), np.stack([beam] * 8)
    frames, darks, flats = (rng.poisson(100 + mean).astype(np.uint16) for mean in exposures)
    return frames, darks, flats, np.radians(degrees).astype(np.float32)


def check(volume, frames, darks, flats, angles):
    """Against the same steps in plain NumPy, and against the object itself."""
    dark, flat, width = darks.mean(axis=0), flats.mean(axis=0), frames.shape[-1]
    spectra = np.fft.rfft(-np.log((frames - dark) / (flat - dark)), 2 * width)
    filtered = np.fft.irfft(spectra * np.fft.rfftfreq(2 * width))[..., :width]
    detector = np.arange(width) - width // 2
    expected = np.zeros(volume.shape)
    for projection, angle in zip(filtered, angles, strict=True):
        across = detector * np.cos(angle) - detector[:, None] * np.sin(angle)
        expected += [np.interp(across, detector, row) for row in projection]
    np.testing.assert_allclose(volume, expected * np.pi / len(angles), atol=1e-5)
    inside = np.hypot(detector, detector[:, None]) < width // 2
    likeness = np.corrcoef(volume[:, inside].ravel(), phantom()[:, inside].ravel())[0, 1]
    assert likeness > 0.95, likeness
    return f"The volume matches plain NumPy, and correlates with the phantom at {likeness:.3f}."


if __name__ == "__main__":
    scan = inputs()
    print(check(reconstruct(*scan), *scan), reconstruct.compare(*scan), sep="\n\n")
