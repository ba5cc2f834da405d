"""Seeded odd tensors through every op and model. `test_fuzz` runs this, since a fault may crash."""

import contextlib
import random

import torch
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import fasttucker as ft
from tests.cases import SHAPE, factors_for, normal, random_indices

REFUSALS = (TypeError, ValueError, IndexError, RuntimeError)
MODELS = ["KaBiN", "Tucker", "CP", "TGL", "CoSTCo", "NCF", "NeuMF"]


class Subclass(torch.Tensor):
    pass


def zero_tensor(x):
    """A slice of one, so that its address is not even 0."""
    return torch._efficientzerotensor((2, *x.shape), dtype=x.dtype, device=x.device)[1]


def imaginary_part(x):
    """Of a conjugate view: the usual way to meet a negative one."""
    return torch.complex(x, -x).conj().imag if x.is_floating_point() else x


def without_storage(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


# The naive op takes all of these, so ours must too, with the same result.
ODD = [
    lambda x: x,
    lambda x: torch.stack([x, x], -1)[..., 1],
    lambda x: torch.stack([x, x])[1],
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    lambda x: x[:1].expand(x.shape),
    lambda x: torch._neg_view(-x),
    lambda x: x.as_subclass(Subclass),
    imaginary_part,
    zero_tensor,
]
# With these a call may refuse, but it may not be wrong.
BAD = [
    lambda x: x.double(),
    lambda x: x.bfloat16(),
    lambda x: x.short(),
    lambda x: x.to(torch.uint8),
    lambda x: x.to("meta"),
    lambda x: x.to_sparse(),
    lambda x: x[1:],
    lambda x: x[..., 1:],
    lambda x: x[:0],
    lambda x: x.flatten(),
    lambda x: x * 50,
    lambda x: -x,
]


def op_case(rng, device):
    """A function of (library, *tensors), and its tensors."""
    count = rng.choice([0, 1, 33])
    indices = random_indices(SHAPE, count).to(rng.choice([torch.int32, torch.int64]))
    factors = factors_for(SHAPE, (3, 3, 3))
    graph = ft.ops.Graph.from_edges(random_indices((7, 7), 20).T.to(device), 7)
    call, tensors = rng.choice(
        [
            (lambda ops, i, *x: ops.cp_dot(x, i), [indices, *factors]),
            (lambda ops, *x: ops.cp_dot(x), factors_for((count,) * 3, (3, 3, 3))),
            (
                lambda ops, i, core, bias, *x: ops.tucker_dot(x, core, i, bias, count == 1),
                [indices, normal(3, 3, 3), normal(1), *factors],
            ),
            (lambda ops, *x: ops.gcn_propagate(graph, *x, count > 0), [factors[0], normal(3, 3)]),
        ]
    )
    return call, [x.to(device) for x in tensors]


def model_case(rng, device):
    name = rng.choice(MODELS)
    naive, fused = (getattr(each, name)(SHAPE, 3, seed=0).to(device) for each in (ft.reference, ft))
    params = dict(fused.named_parameters())

    def call(ops, indices, *values):
        model = naive if ops is ft.reference else fused
        return torch.func.functional_call(model, dict(zip(params, values, strict=True)), indices)

    indices = random_indices(SHAPE, rng.choice([0, 1, 33])).to(device)
    return call, [indices, *(param.detach() for param in params.values())]


def outcome(call, ops, tensors, changes, upstream):
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in tensors]
    given = [change(x) for change, x in zip(changes, leaves, strict=True)]
    result = call(ops, *given)
    if not result.requires_grad:
        return [result]
    grad = upstream(normal(*result.shape or (1,)).to(result.device, result.dtype))
    wanted = [x for x in leaves if x.requires_grad]
    return [result, *torch.autograd.grad(result, wanted, grad, materialize_grads=True)]


def compare(found, expected, tolerance=1e-4):
    plain = [
        [x.detach().as_subclass(torch.Tensor).to_dense() for x in each]
        for each in (found, expected)
    ]
    assert_close(*plain, atol=tolerance, rtol=tolerance, check_dtype=False)


def odd_tensors(rng, device):
    call, tensors = rng.choice([op_case, op_case, model_case])(rng, device)
    changes = [rng.choice(ODD) if rng.random() < 2 / len(tensors) else ODD[0] for _ in tensors]
    arguments = tensors, changes, rng.choice(ODD)
    compare(outcome(call, ft.ops, *arguments), outcome(call, ft.reference, *arguments))


def bad_tensors(rng, device):
    call, tensors = rng.choice([op_case, model_case])(rng, device)
    changes = [ODD[0]] * len(tensors)
    changes[rng.randrange(len(tensors))] = rng.choice(BAD)
    with contextlib.suppress(*REFUSALS):
        found = outcome(call, ft.ops, tensors, changes, ODD[0])
        compare(found, outcome(call, ft.reference, tensors, changes, ODD[0]), 1e-2)


def complex_and_wrapped_tensors(rng, device):
    indices = random_indices(SHAPE, 9).to(device)
    tensors = [x.to(device) for x in (normal(3, 3, 3), *factors_for(SHAPE, (3, 3, 3)))]
    change = rng.choice([lambda x: torch.complex(x, x.flip(0)).conj(), lambda x: TwoTensor(x, x)])
    core, *factors = map(change, tensors)
    for name, arguments in [("cp_dot", [indices]), ("tucker_dot", [core, indices])]:
        scores = [getattr(ops, name)(factors, *arguments) for ops in (ft.ops, ft.reference)]
        assert_close(*(getattr(each, "a", each) for each in scores))


def changed_before_the_backward_pass(rng, device):
    """Autograd does not see an assignment to `data`, and hooks may hand back anything."""
    call, tensors = rng.choice([op_case, model_case])(rng, device)
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in tensors]
    change = rng.choice(ODD + BAD)
    with contextlib.suppress(*REFUSALS):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, change):
            total = call(ft.ops, *leaves).sum()
        total.backward()
    with contextlib.suppress(*REFUSALS):
        total = call(ft.ops, *leaves).sum()
        leaf = rng.choice(leaves)
        leaf.data = change(leaf.data)
        total.backward()


def registered_ops(rng, device):
    """A traced program calls these with whatever it is given."""
    indices = random_indices(SHAPE, 9)
    factors = factors_for(SHAPE, (3, 3, 3))
    graph = ft.ops.Graph.from_edges(random_indices((7, 7), 20).T, 7).in_precision(torch.float32)
    name, constants, params, grad = rng.choice(
        [
            ("cp_dot", [indices], factors, normal(9)),
            ("biased_tucker_dot", [indices], [*factors, normal(3, 3, 3), normal(1)], normal(9)),
            ("gcn_propagate", [*graph[0], *graph[1]], [factors[0], normal(3, 3)], normal(7, 3)),
            ("gcn_propagate_lists", [indices[:7] % 7], [factors[0]], normal(7, 3)),
        ]
    )
    tensors = [x.to(device) for x in (grad, grad, *constants, *params)]
    at = rng.randrange(len(tensors))
    tensors[at] = rng.choice([*ODD, *BAD, without_storage])(tensors[at])
    grad, activated, *tensors = tensors
    arguments = name, tensors[: len(constants)], tensors[len(constants) :], True
    with contextlib.suppress(*REFUSALS):
        torch.ops.fasttucker.fused(*arguments)
    with contextlib.suppress(*REFUSALS):
        torch.ops.fasttucker.fused_backward(*arguments, grad, [True] * len(params), activated)


def neighbour_search(rng, device):
    x = rng.choice(ODD)(normal(9, 3).to(device))
    found, expected = (ops.knn_graph(x, 2).to_dense() for ops in (ft.ops, ft.reference))
    compare([found], [expected])


KINDS = [
    *[odd_tensors] * 3,
    *[bad_tensors, changed_before_the_backward_pass, registered_ops] * 2,
    complex_and_wrapped_tensors,
    neighbour_search,
]


def run(seeds, device="cpu"):
    for seed in seeds:
        print(seed, flush=True)  # The last line names a case that crashed.
        KINDS[seed % len(KINDS)](random.Random(seed), device)
