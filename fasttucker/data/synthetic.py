"""A made-up tensor for the demo."""

import numpy as np


def traffic(zones: int = 20, days: int = 28, seed: int = 0) -> np.ndarray:
    """Trips by origin, destination and hour, with rush hours, quiet weekends and Poisson noise."""
    rng = np.random.default_rng(seed)
    hours = np.arange(24 * days)
    weekend = hours // 24 % 7 >= 5
    rate = np.ones((zones, zones, len(hours)))
    # Each kind of trip has its peak hour, its spread in hours and its weight at weekends.
    for peak, spread, at_weekends in ((8, 1.5, 0.2), (17.5, 2, 0.3), (13, 4, 1.2), (22, 2, 2)):
        from_peak = (hours - peak + 12) % 24 - 12
        daily = np.exp(-0.5 * (from_peak / spread) ** 2) * np.where(weekend, at_weekends, 1)
        weather = np.repeat(rng.lognormal(0, 0.15, days), 24)
        origins, destinations = rng.lognormal(1.7, 0.6, (2, zones))
        rate += np.einsum("i,j,k->ijk", origins, destinations, daily * weather)
    return rng.poisson(rate).astype(np.float64)
