"""What the Triton Tucker and CP ops do beyond the contract that they share with the CPU."""

import dataclasses

import pytest
import torch
from triton.runtime import interpreter

import fasttucker as ft
from fasttucker.kernels.gpu import cp, passes, tucker
from fasttucker.kernels.gpu.designs import dense, grouped, scalar
from tests.cases import normal, random_indices, value_and_grads
from tests.ops import test_scores
from tests.ops.test_scores import both_ops, bound, check, tensors_for

SHAPE = (3, 64, 65)
SMALL = (2, 3, 4)
interpreter_only = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def designs(*names):
    return pytest.mark.parametrize("design", names, indirect=True)


@pytest.mark.parametrize(
    ("sizes", "ranks", "count", "for_op", "for_fit"),
    [
        ((30, 30, 1464), (5, 5, 5), 1024, "Unrolled", "Unrolled"),
        ((30, 30, 1464), (5, 5, 5), 10**6, "Scalar", "Scalar"),
        ((30, 30, 1464), (16, 16, 16), 1024, "Dense", "Grouped"),
        ((10**5, 10**5, 1000), (8, 8, 8), 10**6, "Grouped", "Grouped"),
        ((900, 700, 365), (10, 10, 10), 2**18, "Grouped", "Grouped"),
        ((20_000, 9000, 300), (33, 9, 4), 2**18, "Grouped", "Grouped"),
        ((480_189, 17_770, 2182), (20, 20, 20), 2**16, "Grouped", "Grouped"),
        ((3000, 3000, 3000), (64, 64, 64), 2**17, "Grouped", "Grouped"),
        ((5000, 5000, 5000), (32, 32, 32), 2**14, "Dense", "Dense"),
        ((10**5,) * 3, (64, 64, 64), 10**7, "Dense", "Dense"),  # The slices would take 3 GB.
        ((24, 7, 900, 900), (8, 8, 8, 8), 2**16, "Grouped", "Grouped"),
        ((9000, 9000), (32, 32), 100, "Grouped", "Grouped"),
        ((9000, 9000), (100, 32), 10**6, "Dense", "Dense"),
    ],
)
def test_the_choice_of_design(sizes, ranks, count, for_op, for_fit):
    """The rows with three modes are those that were timed on an H100."""
    found = [tucker.design_for(sizes, ranks, count, "tf32x3", True, fit) for fit in (False, True)]
    assert [type(design).__name__ for design in found] == [for_op, for_fit]


@pytest.mark.parametrize(
    ("shape", "ranks"),
    [(SHAPE, SMALL), ((5, 70), (7, 1)), ((2, 70, 1, 3, 9, 2), (2, 1, 2, 3, 2, 2))],
)
def test_every_design_takes_every_order(device, design, shape, ranks):
    check("tucker", tensors_for("tucker", shape, ranks), random_indices(shape, 70), device)


@designs("grouped", "dense")
@pytest.mark.parametrize(
    ("shape", "ranks"),
    [
        ((40, 64, 65), (9, 33, 17)),
        ((5, 70), (40, 60)),
        ((70, 2, 50, 3), (3, 7, 35, 6)),
    ],
)
def test_ranks_of_several_tiles(device, monkeypatch, design, shape, ranks):
    monkeypatch.setattr(grouped, "SMALL_BATCH", 0)
    monkeypatch.setattr(dense, "MULTIPROCESSORS", 3)
    check("tucker", tensors_for("tucker", shape, ranks), random_indices(shape, 90), device)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_every_design_takes_every_dtype(device, design, dtype):
    check("tucker", tensors_for("tucker", SHAPE, SMALL, dtype), random_indices(SHAPE, 30), device)


def test_every_design_passes_gradcheck_with_the_sigmoid(device, design):
    tensors = [x.to(device) for x in tensors_for("tucker", SMALL, (2, 2, 2), torch.float64)]
    indices = random_indices(SMALL, 9).to(device)

    def call(*tensors):
        return ft.ops.tucker_dot(tensors[:3], tensors[3], indices, tensors[4], sigmoid=True)

    leaves = [x.requires_grad_() for x in tensors]
    assert torch.autograd.gradcheck(call, leaves, fast_mode=True, nondet_tol=1e-12)


def test_every_design_keeps_the_ops_contract(device, design):
    test_scores.test_each_parameter_can_be_the_only_one_trained(device, "tucker")
    test_scores.test_nan_reaches_only_the_entries_that_use_it(device, "tucker", (7, 11, 40))
    check("tucker", tensors_for("tucker", SHAPE, SMALL), random_indices(SHAPE, 0), device)
    shape = (20, 20) if design == "grouped" else (20, 20, 20)
    check("tucker", tensors_for("tucker", shape, SMALL[: len(shape)]), None, device)


@pytest.mark.parametrize("mode", range(3))
def test_a_nan_outside_the_batch_reaches_nothing(device, design, mode):
    tensors = tensors_for("tucker", SHAPE, SMALL)
    tensors[mode][0] = torch.nan
    results = value_and_grads(bound("tucker", random_indices(SHAPE, 9).clamp(1)), tensors, device)
    assert all(result.isfinite().all() for result in results)


@designs("grouped")
@pytest.mark.parametrize("mode", range(3))
def test_a_nan_stays_in_its_own_group(device, design, mode):
    tensors = tensors_for("tucker", SHAPE, SMALL)
    indices = random_indices(SHAPE, 12)
    tensors[mode][indices[5, mode], 1] = torch.nan
    results = [
        value_and_grads(bound("tucker", indices, library), tensors, device)
        for library in (ft.ops, ft.reference)
    ]
    torch.testing.assert_close(*results, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_crowded_gradients_have_copies(device, monkeypatch, design):
    monkeypatch.setattr(passes, "CROWDED_BATCH", 0)
    monkeypatch.setattr(passes, "CROWDED_ROW", 2)
    monkeypatch.setattr(passes, "CROWDED_WRITERS", 2)
    monkeypatch.setattr(scalar, "MOST_PROGRAMS", 2)
    indices = random_indices(SHAPE, 129)
    sinks = passes.sinks_for(cp._design(2), normal(1), [(size, 2) for size in SHAPE], 3, 129)
    assert [sink.copies for sink in sinks] == [8, 8, 1]
    check("tucker", tensors_for("tucker", SHAPE, SMALL), indices, device)
    check("cp", tensors_for("cp", SHAPE, (33,) * 3), indices, device)


@designs("grouped", "dense")
def test_the_backward_pass_reuses_the_forwards_work(device, design, launches):
    tensors = tensors_for("tucker", SHAPE, SMALL)
    value_and_grads(bound("tucker", random_indices(SHAPE, 9)), tensors, device)
    assert (
        launches
        == {
            "grouped": ["slices", "grouped", "grouped", "slices"],
            "dense": [
                "pack",
                "dense_rows",
                "dense_finish",
                "dense_rows",
                "dense_rows",
                "dense_core",
            ],
        }[design]
    )


@designs("unrolled", "scalar", "dense")
@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.usefixtures("deterministic")
def test_deterministic_gradients(backend, device, design, indexed):
    """The audited interpreter fails any launch whose programs add to one address."""
    count = 70 if backend == "interpreter" else 50_000
    indices = random_indices(SHAPE, count).int() if indexed else None
    tucker_ranks = (9, 33, 9) if design == "dense" else SMALL
    for op, ranks in [("tucker", tucker_ranks), ("cp", (3, 3, 3))]:
        tensors = tensors_for(op, SHAPE if indexed else (count,) * 3, ranks)
        check(op, tensors, indices, device)
        if backend == "cuda":
            runs = [value_and_grads(bound(op, indices), tensors, device) for _ in range(2)]
            torch.testing.assert_close(*runs, atol=0, rtol=0)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_never_groups(device):
    check("tucker", tensors_for("tucker", (5, 70), (9, 20)), random_indices((5, 70), 40), device)


@designs("grouped", "dense")
def test_tf32_only_when_torch_allows_it(device, design, allow_tf32):
    tensors, indices = tensors_for("tucker", SHAPE, (2, 16, 16)), random_indices(SHAPE, 64)
    exact = bound("tucker", indices, ft.reference)(*(x.double() for x in tensors))

    def error():
        scores = bound("tucker", indices)(*(x.to(device) for x in tensors))
        return (scores.cpu() - exact).norm() / exact.norm()

    assert error() < 2e-6
    allow_tf32()
    assert 1e-5 < error() < 1e-2


@designs("dense")
def test_the_precision_can_change_between_the_passes(device, design, allow_tf32, launches):
    tensors = [x.to(device).requires_grad_() for x in tensors_for("tucker", SHAPE, SMALL)]
    allow_tf32()
    scores = bound("tucker", random_indices(SHAPE, 9))(*tensors)
    torch.set_float32_matmul_precision("highest")
    scores.sum().backward()
    assert launches.count("pack") == 2  # The first left out the core's low parts.


def test_half_precision_accumulates_in_float32(device):
    factors = [torch.ones(size, 1, dtype=torch.bfloat16, device=device) for size in (1, 100)]
    indices = torch.zeros(1024, 2, dtype=torch.int32, device=device)
    grads = cp.backward(factors[0].new_ones(1024), factors, indices, [True, True])
    assert [grad[0].item() for grad in grads] == [1024, 1024]  # A bfloat16 sum stops at 256.


def test_an_infinity_stays_in_its_own_row(device):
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
def test_an_index_out_of_range_touches_no_memory(device, design, value):
    """The interpreter skips device assertions, so this shows what the kernels do around one."""
    *factors, core, _ = tensors_for("tucker", SHAPE)
    indices, grad, needs = random_indices(SHAPE, 9), normal(9), [True] * 5
    indices[0, 0] = indices[1, 2] = value
    scores = [tucker.forward(factors, core, some, None) for some in (indices, indices[2:])]
    torch.testing.assert_close(scores[0][2:], scores[1])
    torch.testing.assert_close(
        tucker.backward(grad, factors, core, indices, needs),
        tucker.backward(grad[2:], factors, core, indices[2:], needs),
    )


@interpreter_only
@both_ops
def test_an_index_out_of_range_asserts(device, monkeypatch, design, op):
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    monkeypatch.setattr(builder, "options", options)
    tensors, indices = tensors_for(op, SHAPE), random_indices(SHAPE, 9)
    bound(op, indices)(*tensors)
    indices[6, 1] = 64
    with pytest.raises(interpreter.InterpreterError, match="index is out of range"):
        bound(op, indices)(*tensors)


def test_a_mode_without_rows_is_refused(device):
    factors = [torch.ones(size, 2, device=device) for size in (3, 0)]
    with pytest.raises(IndexError, match="mode 1"):
        cp.forward(factors, torch.zeros(1, 2, dtype=torch.int32, device=device))


def test_offsets_beyond_32_bits(device, design):
    """Of the 4 GB table only one row is ever touched, so on a CPU it takes no memory."""
    rows = 2**28 + 1
    table = torch.empty(rows, 8, dtype=torch.float16, device=device)
    table[-1] = torch.arange(8)
    indices = torch.tensor([[0, rows - 1]], dtype=torch.int32, device=device)
    factors = [table.new_ones(1, 8), table]
    assert cp.forward(factors, indices).item() == 28
    assert tucker.forward(factors, table.new_ones(8, 8), indices, None).item() == 8 * 28
