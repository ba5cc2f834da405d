import numpy as np

import fasttucker as ft
from tests.completion.planted import rms


def test_a_trip_that_is_never_seen_takes_after_the_way_back(tmp_path):
    rng = np.random.default_rng(0)
    pairs, sizes = np.triu(rng.normal(0, 0.7, (14, 14))), rng.lognormal(2, 0.4, 14)
    levels = np.outer(sizes, sizes) * np.exp(pairs + pairs.T)
    rates = levels[..., None] * (1.2 + np.sin(np.arange(168) * np.pi / 12))
    given = rng.poisson(rates).astype(float)
    hidden = np.triu(rng.random((14, 14)) < 0.4, 1)
    given[hidden] = np.nan
    ft.Completer(effort="fast").fit(given[..., :144], time=2).save(tmp_path / "model")
    model = ft.Completer.load(tmp_path / "model").update(given[..., 144:])
    errors = (model.complete(given) - rates)[hidden]
    assert max(rms(errors[:, :144]), rms(errors[:, 144:])) < 0.6 * rates[hidden].std()
