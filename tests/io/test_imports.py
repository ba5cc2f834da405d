"""Neither the modules of io/ nor its subpackages import each other in a circle."""

import graphlib
from collections import defaultdict

import pytest

from tests.test_layers import PACKAGE, imported_modules

MODULES = {
    path.relative_to(PACKAGE / "io").with_suffix("").parts: path
    for path in (PACKAGE / "io").rglob("*.py")
}


@pytest.mark.parametrize("depth", [1, 2])
def test_there_is_no_import_cycle(depth):
    graph = defaultdict(set)
    for module, path in MODULES.items():
        for name in imported_modules(path):
            parts = tuple(name.split("."))
            if parts[:2] == ("fasttucker", "io"):
                target = parts[2:4] if parts[2:4] in MODULES else parts[2:3]
                graph[module[:depth]] |= {target[:depth]} - {module[:depth]}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 15
