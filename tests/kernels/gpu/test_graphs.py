"""The paths of the Triton KNN and GCN kernels that only large or lopsided inputs take."""

import pytest
import torch

import fasttucker as ft
from fasttucker.kernels.gpu import gcn, knn
from tests.cases import normal, random_indices
from tests.ops.test_graphs import check_propagation


@pytest.mark.parametrize(("n", "columns", "k"), [(150, 4, 7), (100, 40, 70), (70, 4, 69)])
def test_neighbors_among_many_ties(device, n, columns, k):
    """Small whole numbers give exact similarities, so the order is known to the last tie."""
    rows = normal(n, columns).round().clamp(-1, 1)
    similarity = (rows @ rows.T).fill_diagonal_(-torch.inf)
    want = similarity.argsort(dim=1, descending=True, stable=True)[:, :k]
    assert torch.equal(knn.nearest_neighbors(rows.to(device), k).cpu(), want)


def test_neighbors_never_use_tf32(device, allow_tf32):
    allow_tf32()
    angles = torch.tensor([0.0, 0.012, 0.011, 0.010])
    rows = torch.stack([angles.cos(), angles.sin()], 1).to(device)
    assert knn.nearest_neighbors(rows, 3)[0].tolist() == [3, 2, 1]


def graph_with_hubs(n=140):
    hubs = torch.tensor([0, 5, 6, 130, n - 1]).repeat_interleave(
        torch.tensor([256, 130, 1300, 300, 400])
    )
    edges = torch.cat(
        [torch.stack([torch.arange(len(hubs)) % n, hubs], 1), random_indices((n, n), 99)]
    )
    return ft.ops.Graph.from_edges(torch.cat([edges, edges[:700].flip(1)]).T, n)


@pytest.mark.parametrize("widths", [(5, 19), (70,)])
def test_hub_rows(device, widths):
    tensors = [normal(140, widths[0]), *([normal(*widths, seed=1)] if widths[1:] else [])]
    check_propagation(graph_with_hubs(), tensors, True, device)


@pytest.mark.parametrize("degrees", [(128, 0, 0, 256), (1, 127, 129, 255, 0), (0, 0)])
def test_rows_that_start_and_end_on_span_boundaries(device, degrees):
    starts = torch.tensor([0, *degrees], device=device).cumsum(0)
    columns = torch.zeros(sum(degrees), dtype=torch.int32, device=device)
    weights = torch.arange(len(columns), dtype=torch.float32, device=device)
    sums = gcn.propagate(starts, columns, weights, weights.new_ones(len(degrees), 1), None, False)
    assert sums[:, 0].tolist() == [part.sum().item() for part in weights.split(degrees)]


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_no_program_walks_a_whole_hub(device, monkeypatch):
    gathers, messages = [], gcn._messages
    monkeypatch.setattr(gcn, "_messages", lambda *args: gathers.append(1) or messages(*args))
    edges = 20 * gcn.SPAN.value
    graph = torch.tensor([0, edges]), torch.zeros(edges, dtype=torch.int32), torch.ones(edges)
    assert gcn.propagate(*graph, torch.ones(1, 1), None, False).item() == edges
    assert len(gathers) == 20  # One for each span, and none for the row's own program.
