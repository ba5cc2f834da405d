"""Imports point down only, and the two back ends mirror each other."""

import ast
import re

import pytest

from tests.processes import ROOT

LAYERS = ["kernels", "ops", "models", "training", "completion", "cli"]
PACKAGE = ROOT / "fasttucker"


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fasttucker"):
            yield from (f"{node.module}.{alias.name}".split(".")[1] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_point_down(layer):
    paths, above = list((PACKAGE / layer).rglob("*.py")), set(LAYERS[LAYERS.index(layer) + 1 :])
    assert paths
    assert {
        path.name: found for path in paths if (found := above & set(imported_parts(path)))
    } == {}


@pytest.mark.parametrize("name", ["tucker", "cp", "knn", "gcn"])
def test_launchers_have_the_same_signatures(name):
    cpu, gpu = (
        {
            node.name: [argument.arg for argument in node.args.args]
            for node in ast.parse(
                (PACKAGE / "kernels" / side / f"{name}.py").read_text("utf-8")
            ).body
            if getattr(node, "name", "")
            in ("forward", "backward", "propagate", "nearest_neighbors")
        }
        for side in ("cpu", "gpu")
    )
    assert cpu
    assert cpu == gpu


def test_one_file_uses_the_internals_of_numba():
    public = r"(extending|types|config|njit|core\.errors)\b"
    internal = re.compile(rf"numba\.(?!{public})\w|from numba import.*core")
    paths = {*PACKAGE.glob("**/*.py"), *(PACKAGE / "kernels").glob("**/*.py")}
    users = {path.name for path in paths if internal.search(path.read_text("utf-8"))}
    assert users == {"compiler.py"}
