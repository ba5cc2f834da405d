"""The parts of the models' contract that name no device, through the Triton kernels."""

import pytest

import fasttucker as ft
from tests.models import test_contract as contract

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("name", contract.NAMES),
]


def test_tiny_data_trains_fused(name, launches):
    contract.test_rank_above_a_modes_size_and_three_entries(getattr(ft, name))
    assert "adam" in launches


def test_seeds_and_sparse_gradients(name):
    contract.test_seeds(getattr(ft, name))
    if name != "TGL":
        contract.test_sparse_gradients(name)
