"""The fused perceptron: under NCF, NeuMF and CoSTCo, and on rows of features."""

import itertools

from torch import nn

from bench.baselines import CP_PEERS
from bench.contest import OURS, Case, Entry, contest
from bench.graph_jobs import features
from bench.jobs import Job, training_step
from fasttucker.training.perceptron import fit_perceptron

SENSORS = (214, 61, 144)
MODELS = ("ncf", "neumf", "costco")


def perceptron(width, rows=100_000, inputs=80, batch=512):
    """Whole calls, with their checks and shuffling, against bare torch steps."""

    def build(contender):
        x = features(rows, inputs)
        y = x[:, 0] * x[:, 1]
        if contender == OURS:
            options = {"hidden": (width, width), "epochs": 3, "batch_size": batch}
            return Entry(lambda: fit_perceptron(x.numpy(), y.numpy(), **options), 3 * rows)
        hidden = nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
        step = training_step(nn.Sequential(*hidden, nn.Linear(width, 1), nn.Flatten(0)), contender)
        batches = itertools.cycle(zip(x.split(batch)[:64], y.split(batch), strict=False))
        return Entry(lambda: step(*next(batches)), batch)

    return Case(
        f"perceptron, {inputs} features, 2 layers of {width}, batch {batch}", build, CP_PEERS
    )


test_speed = contest(
    [
        *(Job(name, rank, shape=SENSORS).fit(10) for rank in (7, 16) for name in MODELS),
        Job("neumf", 7, shape=SENSORS).module(),
        Job("neumf", 7, 65536, SENSORS).predict(),
        perceptron(32),
        perceptron(128),
    ]
)
