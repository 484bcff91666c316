"""The package's syntax trees, and the names that each module defines."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path


def get_defined_name(node: ast.AST) -> str:
    match node:
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) | ast.FunctionDef(name):
            return name
    return ""


def get_fields(node: ast.ClassDef) -> dict[str, ast.expr]:
    return {get_defined_name(field): field.annotation for field in node.body if isinstance(field, ast.AnnAssign)}


def find_nodes[Node](root: ast.AST, node_type: type[Node]) -> list[Node]:
    return [node for node in ast.walk(root) if isinstance(node, node_type)]


def mangle_name(module: str, name: str) -> str:
    """Return a name that is unique among all modules, and private if `name` is."""
    return f"{name}_in_{module.partition('.')[2].replace('.', '_')}"


class Package:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        paths = sorted(directory.rglob("*.py"))
        self.paths = {".".join(path.relative_to(directory.parent).with_suffix("").parts): path for path in paths}
        self.sources = {module: path.read_text(encoding="utf-8") for module, path in self.paths.items()}
        self.trees = {module: ast.parse(source, self.paths[module]) for module, source in self.sources.items()}
        self.find_constants = cache(self._find_constants)
        marked = [module for module, source in self.sources.items() if source.startswith("# cython:")]
        graph = {module: [origin for origin, _ in self.list_imports(module)] for module in marked}
        self.compiled = [module for module in TopologicalSorter(graph).static_order() if module in marked]
        classes = [(module, node) for module in self.compiled for node in find_nodes(self.trees[module], ast.ClassDef)]
        self.classes = {node.name: node for _, node in classes}
        self.native = {node.name: module for module, node in classes if "Native" in map(ast.unparse, node.bases)}

    def list_imports(self, module: str) -> list[tuple[str, ast.alias]]:
        """Return what `module` imports eagerly from this package, as (origin module, alias)."""
        nodes = [node for node in self.trees[module].body if isinstance(node, ast.ImportFrom) and not node.is_lazy]
        return [(node.module, alias) for node in nodes if node.module in self.trees for alias in node.names]

    def get_joined_name(self, module: str, name: str) -> str:
        return name if name in self.classes else mangle_name(module, name)

    def _find_constants(self, module: str) -> dict[str, float]:
        """Return the value of each upper-case name that holds a number, whether defined in `module` or imported."""
        values = {}
        for origin, alias in self.list_imports(module):
            if alias.name.isupper() and alias.name in self.find_constants(origin):
                values[alias.asname or alias.name] = self.find_constants(origin)[alias.name]
        for node in self.trees[module].body:
            if isinstance(node, ast.Assign) and (name := get_defined_name(node)).isupper():
                leaves = [n for n in find_nodes(node.value, ast.expr) if not isinstance(n, ast.BinOp | ast.UnaryOp)]
                if all(isinstance(getattr(n, "value", values.get(ast.unparse(n))), int | float) for n in leaves):
                    values[name] = eval(ast.unparse(node.value), dict(values))
        return values
