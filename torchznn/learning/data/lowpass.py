"""The filter that comes before a coarser sampling. It delays nothing, and it leaves a trend as it is."""

import numpy as np

# In cycles per new step: all below PASS is kept, and all above STOP, the new Nyquist frequency, is removed.
PASS = 0.4
STOP = 0.5
# The level at either end is that of a parabola through this many new steps.
END_STEPS = 3


def lowpass(values: np.ndarray, ratio: np.ndarray) -> np.ndarray:
    """Evenly spaced `values` (row, piece, column) without what would alias at a step of `ratio` (piece, 1) rows.

    The sine transform continues a record by turning it about its ends, so that it has neither a jump nor a kink
    there. The gain falls from PASS to STOP as a raised cosine.
    """
    from scipy import fft

    rows = len(values)
    if rows < 3:
        return values
    chord = np.linspace(values[0], values[-1], rows)
    rest = values - chord
    # A turn about the last sample itself would turn that sample's noise into a step.
    reach = min(rows, round(END_STEPS * ratio.mean()))
    tilt = np.linspace(_level_at_start(rest[:reach]), _level_at_start(rest[::-1][:reach]), rows)
    frequency = ratio * np.arange(1, rows - 1)[:, None, None] / (2 * (rows - 1))
    gain = 0.5 + 0.5 * np.cos(np.pi * ((frequency - PASS) / (STOP - PASS)).clip(0, 1))
    spectrum = fft.dst((rest - tilt)[1:-1], type=1, axis=0)
    smooth = chord + tilt
    smooth[1:-1] += fft.idst(gain * spectrum, type=1, axis=0)
    return smooth


def _level_at_start(values: np.ndarray) -> np.ndarray:
    rows = len(values)
    # Weights that fade at both ends keep a hum out of the fit.
    weights = np.sin(np.pi * np.arange(1, rows + 1) / (rows + 1))
    fit = np.polynomial.polynomial.polyfit(np.linspace(0, 1, rows), values.reshape(rows, -1), 2, w=weights)
    # A hum that is barely too fast to keep bends the parabola out of the samples' range.
    return fit[0].reshape(values.shape[1:]).clip(values.min(0), values.max(0))
