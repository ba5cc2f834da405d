"""What the Triton Tucker and CP ops do beyond the contract that they share with the CPU."""

import dataclasses

import pytest
import torch
from triton.runtime import interpreter

import fasttucker as ft
from fasttucker.kernels.gpu import cp, passes, tucker
from tests.cases import normal, random_indices, value_and_grads
from tests.ops.test_scores import both_ops, bound, check, tensors_for

# A mode that is summed in registers, one at that limit, and one beyond it.
SHAPE = (3, 64, 65)
interpreter_only = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


@pytest.mark.parametrize(
    ("op", "shape", "ranks"),
    [
        ("tucker", SHAPE, (8, 8, 8)),
        ("tucker", SHAPE, (9, 16, 5)),
        ("tucker", SHAPE, (2, 3, 17)),
        ("tucker", (5, 70), (40, 70)),
        ("tucker", (1, 70, 2, 3), (3, 2, 35, 2)),
        ("cp", SHAPE, (33, 33, 33)),
    ],
)
def test_programs_that_take_several_blocks(device, monkeypatch, op, shape, ranks):
    monkeypatch.setattr(passes, "MOST_PROGRAMS", 7)
    check(op, tensors_for(op, shape, ranks), random_indices(shape, 200), device)


@both_ops
@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.usefixtures("deterministic")
def test_deterministic_gradients(backend, device, op, indexed):
    """The audited interpreter fails any launch that adds twice to one address."""
    count = 150 if backend == "interpreter" else 50_000
    tensors = tensors_for(op, SHAPE if indexed else (count,) * 3)
    indices = random_indices(SHAPE, count).int() if indexed else None
    check(op, tensors, indices, device)
    runs = [value_and_grads(bound(op, indices), tensors, device) for _ in range(2)]
    torch.testing.assert_close(*runs, atol=0, rtol=0)


def test_tf32_only_when_torch_allows_it(device, allow_tf32):
    tensors, indices = tensors_for("tucker", SHAPE, (2, 16, 16)), random_indices(SHAPE, 64)
    exact = bound("tucker", indices, ft.reference)(*(x.double() for x in tensors))

    def error():
        scores = bound("tucker", indices)(*(x.to(device) for x in tensors))
        return (scores.cpu() - exact).norm() / exact.norm()

    assert error() < 2e-6
    allow_tf32()
    assert 1e-5 < error() < 1e-2


def test_half_precision_accumulates_in_float32(device):
    factors = [torch.ones(size, 1, dtype=torch.bfloat16, device=device) for size in (1, 100)]
    indices = torch.zeros(1024, 2, dtype=torch.int32, device=device)
    grads = cp.backward(factors[0].new_ones(1024), factors, indices, [True, True])
    assert [grad[0].item() for grad in grads] == [1024, 1024]  # A bfloat16 sum stops at 256.


def test_an_infinity_stays_in_its_own_row_of_a_small_mode(device):
    factors = [torch.ones(4, 2, device=device), torch.ones(4, 2, device=device)]
    factors[1][2, 0] = torch.inf
    indices = torch.arange(4, device=device)[:, None].expand(4, 2)
    grad, _ = cp.backward(torch.ones(4, device=device), factors, indices, [True, False])
    assert torch.equal(grad, factors[1])


def test_frozen_parameters_launch_nothing(device, launches):
    *factors, core, _ = (x.to(device) for x in tensors_for("tucker", SHAPE))
    indices, grad = random_indices(SHAPE, 5).to(device), normal(5).to(device)
    assert tucker.backward(grad, factors, core, indices, [False] * 5) == [None] * 5
    assert not launches
    tucker.backward(grad, factors, core, indices, [True] * 5)
    assert len(launches) == 1


@interpreter_only
@pytest.mark.parametrize("value", [-1, 65, 2**32 + 1, -(2**63)])
def test_an_index_out_of_range_touches_no_memory(device, value):
    """The interpreter skips device assertions, so this shows what the kernels do around one."""
    *factors, core, _ = tensors_for("tucker", SHAPE)
    indices, grad, needs = random_indices(SHAPE, 9), normal(9), [True] * 5
    indices[0, 0] = indices[1, 2] = value
    assert tucker.forward(factors, core, indices, None)[:2].tolist() == [0, 0]
    torch.testing.assert_close(
        tucker.backward(grad, factors, core, indices, needs),
        tucker.backward(grad[2:], factors, core, indices[2:], needs),
    )


@interpreter_only
@both_ops
def test_an_index_out_of_range_asserts(device, monkeypatch, op):
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)
    tensors, indices = tensors_for(op, SHAPE), random_indices(SHAPE, 70)
    bound(op, indices)(*tensors)
    indices[66, 1] = 64
    with pytest.raises(interpreter.InterpreterError, match="index is out of range"):
        bound(op, indices)(*tensors)


def test_offsets_beyond_32_bits(device):
    """Of the 4 GB table only one row is ever touched, so on a CPU it takes no memory."""
    rows = 2**28 + 1
    table = torch.empty(rows, 8, dtype=torch.float16, device=device)
    table[-1] = torch.arange(8)
    indices = torch.tensor([[0, rows - 1]], dtype=torch.int32, device=device)
    factors = [table.new_ones(1, 8), table]
    assert cp.forward(factors, indices).item() == 28
    assert tucker.forward(factors, table.new_ones(8, 8), indices, None).item() == 8 * 28
