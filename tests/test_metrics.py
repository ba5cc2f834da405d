import math

import pytest
import torch

from fasttucker import metrics


def test_known_values():
    found = metrics.score([0, 3, -4], torch.tensor([1.0, 5, -2], requires_grad=True))
    expected = {"mae": 5 / 3, "rmse": math.sqrt(3), "mre": (2 / 3 + 1 / 2) / 2, "nre": 3 / 5}
    assert found == pytest.approx(expected)


def test_relative_errors_of_zeros_are_undefined():
    assert math.isnan(metrics.mre([0], [1])) and math.isnan(metrics.nre([0], [1]))


@pytest.mark.parametrize("pair", [([1, 2], [[1], [2]]), ([], [])])
def test_nothing_is_broadcast_or_averaged_over_nothing(pair):
    with pytest.raises(ValueError):
        metrics.rmse(*pair)
