"""The import graph is layered and has no cycle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "dasklrr").rglob("*.py")
}
# A package may import those of earlier lines.
LAYERS = [
    {"errors", "types", "progress"},
    {"config", "labels", "progress_display"},
    {"blocks"},
    {"linalg"},
    {"io", "neighbors"},
    {"preprocessing"},
    {"representation"},
    {"graph"},
    {"semi_supervised"},
    {"cluster"},
    {"model_selection"},
    {"diagnostics", "active_learning", "evaluation"},
    {"workflow"},
    {"store"},
    {"pipeline", "estimators"},
    {"report"},
    {"cli"},
    {"", "__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def iter_imports(module):
    """Yield the project's modules that `module` imports, also in functions and for types.

    The package's `__version__` is exempt: `dasklrr/__init__.py` imports nothing when it loads.
    """
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("dasklrr."))
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                if node.module in MODULES and alias.name != "__version__":
                    yield name if name in MODULES else node.module


def get_package(module):
    return f"{module}.".split(".")[1]


def test_packages_import_only_lower_layers():
    edges = {(get_package(a), get_package(b)) for a in MODULES for b in iter_imports(a)}
    assert ("workflow", "model_selection") in edges
    assert not {(a, b) for a, b in edges if a != b and LEVELS[a] <= LEVELS[b]}


def test_modules_have_no_import_cycle():
    graph = {module: set(iter_imports(module)) - {module} for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == MODULES.keys()  # or CycleError
