"""The audited interpreter catches the faults that the other tests trust it to catch."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = [
    pytest.mark.parametrize("backend", ["interpreter"], indirect=True),
    pytest.mark.usefixtures("backend"),
]


@triton.jit
def _faulty_kernel(cells, FAULT: tl.constexpr):
    own = cells + tl.program_id(0)
    if FAULT == "outside every argument":
        tl.load(own + 2)
    elif FAULT == "stores where another reads":
        tl.store(own, tl.load(own + 1))
    elif FAULT == "reads what it adds to":
        tl.atomic_add(own, tl.load(cells))
    else:
        tl.atomic_add(cells, 1.0)


@pytest.mark.parametrize(
    "fault",
    ["outside every argument", "stores where another reads", "reads what it adds to", "order of"],
)
@pytest.mark.usefixtures("deterministic")
def test_a_faulty_kernel_fails(fault):
    with pytest.raises(Exception, match=fault):
        _faulty_kernel[(2,)](torch.zeros(3), fault)
