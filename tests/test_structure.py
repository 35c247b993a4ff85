"""Imports run one way."""

import ast
from pathlib import Path

import networkx as nx

ROOT = Path(__file__).parent.parent
#: Each may import those before it.
PACKAGES = ["sharded", "outputs", "passes", "capture", "runtime", "checkpoint", "inspection"]


def _imports():
    files = [*(ROOT / "tpcompile").rglob("*.py"), *(ROOT / "tpcompile" / "passes").glob("*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in files}
    graph = nx.DiGraph()
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                targets = (f"{node.module}.{alias.name}" for alias in node.names)
                graph.add_edges_from((name, target if target in modules else node.module) for target in targets)
            elif isinstance(node, ast.Import):
                graph.add_edges_from((name, alias.name) for alias in node.names)
    return graph


def test_no_cycles():
    assert list(nx.simple_cycles(_imports())) == []


def test_packages_are_layers():
    imports = _imports()
    assert set(PACKAGES) == {path.name for path in (ROOT / "tpcompile").iterdir() if (path / "__init__.py").exists()}
    for index, package in enumerate(PACKAGES):
        own = [name for name in imports if name.startswith(f"tpcompile.{package}.")]
        above = tuple(f"tpcompile.{name}" for name in PACKAGES[index + 1 :])
        assert own and not [name for each in own for name in nx.descendants(imports, each) if name.startswith(above)]


def test_passes_know_nothing_of_transformers():
    reached = nx.descendants(_imports(), "tpcompile.passes.pipeline")
    assert "tpcompile.passes.rules" in reached
    assert not [name for name in reached if name.startswith(("transformers", "peft"))]
