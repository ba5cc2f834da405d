"""Made-up data, for the demo and the examples."""

import numpy as np
import pandas as pd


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


def readings(days: int = 14, seed: int = 0) -> pd.DataFrame:
    """Hourly PM2.5 at five stations, with outages (absent rows) and dropped readings (NaN)."""
    rng = np.random.default_rng(seed)
    stations = ["centre", "east", "harbour", "north", "west"]
    times = pd.date_range("2024-03-01", periods=24 * days, freq="h")
    hours = np.arange(len(times))
    weather = np.interp(hours, hours[::12], rng.normal(0, 0.35, 2 * days))
    rush = np.exp(-0.5 * ((hours % 24 - [[8], [18]]) / 2) ** 2).sum(axis=0)
    level = rng.uniform(8, 20, (len(stations), 1))
    traffic_share = rng.uniform(0.4, 1.2, (len(stations), 1))
    pm25 = level * np.exp(weather) * (1 + traffic_share * rush)
    pm25 *= rng.lognormal(0, 0.05, pm25.shape)
    pm25[rng.random(pm25.shape) < 0.05] = np.nan
    frame = pd.MultiIndex.from_product([stations, times], names=["station", "time"]).to_frame(False)
    outage = np.repeat(rng.random((len(stations), 2 * days)) < 0.15, 12, axis=1)
    return frame.assign(pm25=pm25.round(1).ravel())[~outage.ravel()].reset_index(drop=True)
