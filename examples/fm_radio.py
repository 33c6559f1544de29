"""Demodulate a broadcast FM signal: filter, decimate, discriminate, and decimate again.

The halos and strides of all three steps chain inside one streamed stage. Each sample goes up once,
and what comes down is a hundredth of the size.

    python examples/fm_radio.py

The signal is simulated: two tones, sampled at 2.4 MHz, in noise.
"""

import numpy as np
import scipy.signal

import residency as rs
from residency import signal

RATE, DEVIATION = 2_400_000, 75_000
TO_CHANNEL, TO_AUDIO = 10, 5
TONES = (440, 1000)


@rs.pipeline
def demodulate(iq, channel_taps, audio_taps):
    channel = signal.resample_poly(iq, 1, TO_CHANNEL, window=channel_taps)
    phase_steps = np.angle(channel[1:] * channel[:-1].conj())
    sound = phase_steps * (RATE / TO_CHANNEL / (2 * np.pi * DEVIATION))
    return signal.resample_poly(sound, 1, TO_AUDIO, window=audio_taps)


def inputs(seconds=0.5):
    time = np.arange(int(seconds * RATE)) / RATE
    audio = sum(0.4 * np.sin(2 * np.pi * tone * time) for tone in TONES)
    noise = np.random.default_rng(0).normal(0, 0.1, (len(time), 2)) @ [1, 1j]
    iq = np.exp(2j * np.pi * DEVIATION * np.cumsum(audio) / RATE) + noise
    channel_taps = scipy.signal.firwin(41, 100_000, fs=RATE)
    audio_taps = scipy.signal.firwin(31, 15_000, fs=RATE / TO_CHANNEL)
    return iq.astype(np.complex64), channel_taps.astype(np.float32), audio_taps.astype(np.float32)


def check(audio, iq, channel_taps, audio_taps):
    """Against SciPy's convolution, and against the tones that were sent."""
    channel = scipy.signal.convolve(iq.astype(complex), channel_taps, "same")[::TO_CHANNEL]
    frequency = np.diff(np.unwrap(np.angle(channel))) * RATE / TO_CHANNEL / (2 * np.pi)
    expected = scipy.signal.convolve(frequency / DEVIATION, audio_taps, "same")[::TO_AUDIO]
    np.testing.assert_allclose(audio, expected, atol=1e-5)
    bins = np.fft.rfftfreq(len(audio), TO_CHANNEL * TO_AUDIO / RATE)
    loudest = np.sort(bins[np.argsort(abs(np.fft.rfft(audio)))[-2:]])
    np.testing.assert_allclose(loudest, TONES)
    return f"The audio matches SciPy's. Its tones are {loudest[0]:.0f} and {loudest[1]:.0f} Hz."


if __name__ == "__main__":
    radio = inputs()
    print(check(demodulate(*radio), *radio), demodulate.compare(*radio), sep="\n\n")
