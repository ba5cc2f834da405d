"""Generated tensors of kinds that the development sets lack. Their series differ much in size."""

import numpy as np
import scipy


def _autoregression(shape: tuple[int, ...], memory: float, rng: np.random.Generator) -> np.ndarray:
    """Of unit variance, along the last mode."""
    shocks = rng.standard_normal(shape) * np.sqrt(1 - memory**2)
    shocks[..., 0] /= np.sqrt(1 - memory**2)
    return scipy.signal.lfilter([1], [1, -memory], shocks)


def car_parks(rng: np.random.Generator) -> np.ndarray:
    """Cars by park, day and half hour. Parks serve offices, shops and events, and may fill up."""
    parks, days, slots = shape = 30, 77, 18
    hours = 8 + np.arange(slots) / 2
    weekday = np.arange(days) % 7
    christmas = (np.arange(days) / days) ** 3
    by_day = np.array([
        np.array([1, 1.05, 1.05, 1, 0.9, 0.25, 0.15])[weekday],
        np.array([0.6, 0.6, 0.65, 0.7, 0.8, 1.3, 1])[weekday] * (1 + christmas / 2),
        rng.exponential(1, days) * (rng.random(days) < 0.2),
    ]) * np.exp(0.06 * _autoregression((3, days), 0.4, rng))  # fmt: skip
    peaks = np.array([12, 13.5, 14.5])[:, None, None] + rng.normal(0, 0.5, (3, parks, 1))
    by_slot = np.exp(-0.5 * ((hours - peaks) / np.array([4, 2.6, 2])[:, None, None]) ** 2)
    demand = np.einsum("pk,kd,kps->pds", rng.dirichlet([0.6, 0.6, 0.2], parks), by_day, by_slot)
    demand *= np.exp(0.06 * _autoregression((parks, days), 0.7, rng))[..., None]
    demand += 0.05 + 0.02 * _autoregression(shape, 0.92, rng)
    capacity = np.geomspace(60, 6000, parks)[rng.permutation(parks), None, None]
    cars = np.rint(capacity * (demand * rng.uniform(0.6, 1.2, (parks, 1, 1))).clip(0.01, 1))
    is_off = (rng.random((parks, days)) < 0.08) | (rng.random(days) < 0.05)
    return np.where(is_off[..., None], np.nan, cars)


def metro(rng: np.random.Generator) -> np.ndarray:
    """Passengers by station, day and ten minutes, with a holiday, and trains in bursts."""
    stations, days, slots = shape = 80, 25, 108
    hours = 6 + np.arange(slots) / 6
    is_off = ((np.arange(days) + 1) % 7 >= 5) | (np.arange(days) == 0)
    trips = ((8, 0.7, 0.25), (18, 0.9, 0.4), (14, 4, 1.5), (21, 1, 1.1))
    rate = np.zeros(shape)
    for peak, spread, when_off in trips:
        own = peak + rng.normal(0, 0.25, (stations, 1, 1))
        by_day = np.where(is_off, when_off, 1) * rng.lognormal(0, 0.05, days)
        by_day = by_day * np.where(is_off, rng.lognormal(0, 0.25, (stations, 1)), 1)
        sizes = rng.lognormal(-np.log(spread), 0.5, (stations, 1, 1))
        rate += sizes * by_day[..., None] * np.exp(-0.5 * ((hours - own) / spread) ** 2)
    rate *= 140 * rng.lognormal(0, 0.8, (stations, 1, 1))
    rate *= np.exp(0.04 * _autoregression((stations, days * slots), 0.98, rng)).reshape(shape)
    bursts = rng.lognormal(0, 0.08, (stations, 1, slots)) * rng.lognormal(0, 0.07, shape)
    return rng.poisson(rate * bursts).astype(float)


def trips(rng: np.random.Generator) -> np.ndarray:
    """Trips by origin, destination and hour, which fall with distance and mostly come back."""
    zones, hours = 24, np.arange(24 * 35)
    places = rng.random((zones, 2))
    sizes = rng.lognormal(0, 0.7, zones)
    affinity = rng.normal(0, 0.25, (zones, zones))
    apart = scipy.spatial.distance.cdist(places, places)
    levels = np.outer(sizes, sizes) * np.exp(-3 * apart + affinity + affinity.T)
    rate = np.full((zones, zones, len(hours)), 0.1)
    for peak, spread, at_weekends in ((8, 1.5, 0.2), (17.5, 2, 0.3), (13, 4, 1.2), (22, 2, 2)):
        daily = np.exp(-0.5 * (((hours - peak + 12) % 24 - 12) / spread) ** 2)
        daily *= np.where(hours // 24 % 7 >= 5, at_weekends, 1)
        daily *= np.exp(0.15 * _autoregression(hours.shape, 0.9, rng))
        rate += np.einsum("i,j,k->ijk", *rng.lognormal(0, 0.4, (2, zones)), daily)
    return rng.poisson(25 * levels[..., None] * rate).astype(float)


def sea(rng: np.random.Generator) -> np.ndarray:
    """Temperature by latitude, longitude and month: a mean field, seasons and smooth anomalies."""
    shape = 24, 70, 180

    def field(*widths: float) -> np.ndarray:
        smooth = scipy.ndimage.gaussian_filter(rng.standard_normal(shape), widths)
        return smooth / smooth.std()

    latitude = np.linspace(-1, 1, shape[0])[:, None, None]
    mean = 28 - 4 * latitude**2 + (1.5 * field(4, 15, 0) + 0.3 * field(1.5, 2, 0))[..., :1]
    seasons = (2 * latitude + 0.4 * field(3, 8, 0)[..., :1]) * np.sin(
        np.arange(shape[2]) * np.pi / 6
    )
    return mean + seasons + 0.6 * field(5, 20, 4) + 0.25 * field(2, 5, 0.7) + 0.08 * field(1, 1, 0)
