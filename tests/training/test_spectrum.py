import numpy as np
import pytest
from scipy import signal

from fasttucker.training.spectrum import PaddedTable, SpectrumEstimator


def shared_swings(count=3, steps=2000, seed=0):
    """One slow process in every series, and white noise of 0.3."""
    rng = np.random.default_rng(seed)
    swings = signal.lfilter([0.3], [1, -0.95], rng.normal(size=steps))
    return swings + rng.normal(0, 0.3, (count, steps)), swings


def estimated(table, periods=(1,)):
    padded = PaddedTable(table, periods)
    return SpectrumEstimator(padded, periods[0], 0).advance(12, 8), padded


def dense_covariance(spectrum, steps):
    gains = np.exp(spectrum.logs.astype(np.float64)).T
    by_frequency = gains[:, :, None] * spectrum.coherence[spectrum.bands] * gains[:, None]
    by_lag = np.fft.irfft(by_frequency, steps, axis=0)
    blocks = by_lag[np.subtract.outer(np.arange(steps), np.arange(steps))]
    return blocks.transpose(2, 0, 3, 1).reshape(steps * len(spectrum.logs), -1)


@pytest.mark.parametrize("steps", [100, 107])
def test_conjugate_gradients_find_the_gaussian_conditional_mean(steps):
    table = shared_swings(steps=steps)[0]
    table[np.random.default_rng(1).random(table.shape) < 0.3] = np.nan
    table[:, 40:50] = np.nan
    spectrum, padded = estimated(table)
    covariance = dense_covariance(spectrum, padded.start.shape[1])
    seen = padded.missing.ravel() == 0
    known = padded.start.ravel()[seen]
    expected = covariance[:, seen] @ np.linalg.solve(covariance[np.ix_(seen, seen)], known)
    found = spectrum._solved(padded, padded.start, 1e-9)
    np.testing.assert_allclose(found.ravel(), expected, atol=2e-3)


def test_the_steps_variance_is_recovered_although_half_the_cells_are_missing():
    """The straight lines that the estimate starts from have about a third of it."""
    truth = shared_swings(steps=600)[0]
    table = np.where(np.random.default_rng(1).random(truth.shape) < 0.5, np.nan, truth)
    spectrum, padded = estimated(table)
    found = dense_covariance(spectrum, padded.start.shape[1])
    assert 2 * (found[0, 0] - found[0, 1]) == pytest.approx(np.diff(truth[0]).var(), rel=0.3)


def test_a_spike_in_one_series_spreads_less_than_a_gaussian_model_would_have_it():
    table, swings = shared_swings(count=5)
    at = np.arange(100, 1900, 100)
    spectrum = estimated(table)[0]
    table[1, at] += 5
    table[0, at] = np.nan
    padded = PaddedTable(table, (1,))
    fills = spectrum.fill(padded), spectrum._solved(padded, padded.start, 1e-6)
    robust, gaussian = (np.mean(x[0, at] - swings[at]) for x in fills)
    assert 0 < robust < 0.7 * gaussian


def test_smooth_series_that_copy_each_other_stay_within_float32():
    rng = np.random.default_rng(0)
    waves = np.sin(np.outer([0.05, 0.11], np.arange(1000)))
    truth = rng.normal(size=(40, 2)) @ waves
    table = truth.copy()
    table[:10, -80:] = np.nan
    spectrum, padded = estimated(table)
    assert np.linalg.cond(spectrum.coherence.astype(np.float64)).max() < 2e6
    assert np.abs(spectrum.fill(padded)).max() < 2 * np.abs(truth).max()
