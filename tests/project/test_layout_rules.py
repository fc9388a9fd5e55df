"""The shape of the source, as docs/architecture.md lays it out."""

import ast
import collections

from ipu_train.tasks import TASKS
from tests.places import ROOT

PACKAGE = ROOT / "ipu_train"
# From the top. The names on one line are on one level, and may import each other.
LEVELS = """
    __init__ __main__ _library
    cli
    api
    workflows
    training
    features
    results
    runtime
    rewrites
    model
    runs
    data
    tasks
    heads
    optimizers
    kernels
    normalization
    config
    compat
    arguments batch_config cpu digests errors files lazy logs registration version
"""
DEPTH = {name: depth for depth, line in enumerate(LEVELS.splitlines()) for name in line.split()}
SPIKING_FILES = {
    "model/families/spiking_resnet.py",
    "model/layers/spiking.py",
    "normalization/td_batch_norm.py",
}
TABLES = {"_library.py", "model/families/__init__.py", "model/layers/__init__.py"}


def sources():
    return {
        path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text("utf-8"))
        for path in PACKAGE.rglob("*.py")
    }


def imported_names(node):
    """In full, and only those that are imported when the program runs."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "Imports are absolute."
        return [f"{node.module}.{alias.name}" for alias in node.names]
    for_types = isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"
    children = node.orelse if for_types else ast.iter_child_nodes(node)
    return [name for child in children for name in imported_names(child)]


def import_graph():
    """For each module, the package's modules that it imports, at its top or in a function."""
    trees = {
        f"ipu_train/{path[:-3]}".replace("/__init__", "").replace("/", "."): tree
        for path, tree in sources().items()
    }

    def module_of(name):
        return name if name in trees else name.rpartition(".")[0]

    return {
        module: set(map(module_of, imported_names(tree))) & trees.keys() - {module}
        for module, tree in trees.items()
    }


def in_circles(graph):
    """The nodes that can reach themselves."""

    def reached_from(start):
        reached, new = set(), graph[start]
        while new:
            reached |= new
            new = {after for node in new for after in graph[node]} - reached
        return reached

    return sorted(node for node in graph if node in reached_from(node))


def code_of(tree):
    """Its names and strings, without comments and docstrings."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.dump(tree)


def test_imports_point_down():
    edges = {
        (path, path.split("/")[0].partition(".")[0], [*name.split("."), "__init__"][1])
        for path, tree in sources().items()
        for name in imported_names(tree)
        if name.split(".")[0] == "ipu_train"
    }
    assert ("cli/train.py", "cli", "api") in edges
    assert [(path, used) for path, own, used in sorted(edges) if DEPTH[used] < DEPTH[own]] == []


def test_no_imports_go_in_a_circle():
    graph = import_graph()
    assert in_circles(graph) == []
    graph["ipu_train.training.trainer"].add("ipu_train.api.training")
    assert "ipu_train.workflows.run" in in_circles(graph)


def test_a_class_name_means_one_thing():
    homes = collections.defaultdict(set)
    for path, tree in sources().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                # The seam has each of its classes twice, and a process loads one side.
                homes[node.name].add(path.replace("compat/keras2", "compat/keras3"))
    assert homes["BatchNormIPU"] == {"normalization/batch_norm.py"}
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_nothing_outside_the_family_knows_that_it_spikes():
    texts = {path: code_of(tree) for path, tree in sources().items()}
    texts.update({path.name: path.read_text("utf-8") for path in PACKAGE.rglob("*.jinja")})
    knowing = {path for path, text in texts.items() if "spik" in text.lower()}
    assert "model/families/spiking_resnet.py" in knowing
    assert knowing - SPIKING_FILES - TABLES == set()


def test_nothing_outside_the_tasks_imports_one():
    graph = import_graph()
    own = {f"ipu_train.tasks.{name.replace('-', '_')}" for name in TASKS}
    importers = {module for module, imported in graph.items() if imported & own}
    assert importers == {"ipu_train.tasks"}
