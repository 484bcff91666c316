"""Rewrites a module's syntax tree for the namespace of its extension."""

import ast
from collections import Counter

from tcpforensics._build.declarations import UNCHECKED, get_result_type, is_c_function
from tcpforensics._build.sources import Package, find_nodes, get_defined_name, get_fields, mangle_name

# A connection has about a hundred objects. They form no cycle unless they hold a callback, so they need no GC
# header, and a finalized connection's objects serve the next one. Cython ignores both directives in a `.pxd`.
PER_CONNECTION_MODULES = ("tcpforensics.tracking.", "tcpforensics.analysis.", "tcpforensics.common.containers")
PER_CONNECTION_DECORATORS = [
    ast.parse(f"cython.{name}", mode="eval").body for name in ("freelist(32)", "no_gc", "final", "cclass")
]


class AliasInliner(ast.NodeTransformer):
    """Turns `board = self.board` back into `self.board`, because Cython counts a reference for every local."""

    def __init__(self, function: ast.FunctionDef, fixed_fields: set[str]) -> None:
        self.fixed_fields = fixed_fields
        self.aliases: dict[str, ast.expr] = {}
        self.store_counts = Counter(n.id for n in find_nodes(function, ast.Name) if isinstance(n.ctx, ast.Store))

    def record_alias(self, target: ast.expr, value: ast.expr | None) -> bool:
        match target, value:
            case ast.Name(name), ast.Attribute(ast.Name("self"), field) as attribute:
                if field in self.fixed_fields and self.store_counts[name] == 1:
                    self.aliases[name] = attribute
                    return True
        return False

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.Pass() if self.record_alias(node.target, node.value) else self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        match node:
            case ast.Assign([ast.Tuple(targets) as left], ast.Tuple(values) as right):
                kept = [pair for pair in zip(targets, values, strict=True) if not self.record_alias(*pair)]
                left.elts, right.elts = [pair[0] for pair in kept], [pair[1] for pair in kept]
                return self.generic_visit(node) if kept else ast.Pass()
        return ast.Pass() if self.record_alias(node.targets[0], node.value) else self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self.aliases.get(node.id, node)


class ModuleRewriter(ast.NodeTransformer):
    """Mangles module-level names, and removes the constants, fields and imports that the declarations replace."""

    def __init__(self, package: Package, module: str, reassigned_fields: set[str]) -> None:
        self.package, self.reassigned_fields, self.returns_status = package, reassigned_fields, False
        self.constants = package.find_constants(module)
        self.is_per_connection = module.startswith(PER_CONNECTION_MODULES)
        self.names = {
            alias.asname or alias.name: package.get_joined_name(origin, alias.name)
            for origin, alias in package.list_imports(module)
            if origin in package.compiled
        }
        own_names = [*self.constants, *filter(None, map(get_defined_name, package.trees[module].body))]
        self.names |= {name: mangle_name(module, name) for name in own_names}

    def visit_Module(self, node: ast.Module) -> ast.AST:
        node.body = [child for child in node.body if get_defined_name(child) not in self.constants]
        for child in node.body:
            if isinstance(child, ast.FunctionDef):
                child.name = self.names[child.name]
        return self.generic_visit(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST | None:
        node.names = [alias for alias in node.names if (alias.asname or alias.name) not in self.constants]
        return node if node.names and node.module not in ("__future__", *self.package.compiled) else None

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        if node.name in self.package.native:
            fields = get_fields(node)
            fixed = {name for name in fields if ast.unparse(fields[name]) in self.package.native}
            node.bases, node.body = [], [child for child in node.body if not isinstance(child, ast.AnnAssign)]
            if self.is_per_connection and not any(name.startswith("on_") for name in fields):
                node.decorator_list += PER_CONNECTION_DECORATORS
            node.body += ast.parse(f"_field_names = {' '.join(fields)!r}; __deepcopy__ = copy_native").body
            for function in find_nodes(node, ast.FunctionDef):
                AliasInliner(function, fixed - self.reassigned_fields).visit(function)
        return self.generic_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [UNCHECKED if ast.unparse(d) == "checks_its_bounds" else d for d in node.decorator_list]
        self.returns_status = is_c_function(node) and get_result_type(node, self.package) == "int"
        return self.generic_visit(node)

    def visit_Return(self, node: ast.Return) -> ast.AST:
        return ast.Return(ast.Constant(0)) if self.returns_status else self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self.names.get(node.id, node.id), node.ctx)


def rewrite_modules(package: Package) -> dict[str, ast.Module]:
    functions = [node for module in package.compiled for node in find_nodes(package.trees[module], ast.FunctionDef)]
    attributes = [node for f in functions if f.name != "__init__" for node in find_nodes(f, ast.Attribute)]
    reassigned = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    return {m: ModuleRewriter(package, m, reassigned).visit(ast.parse(package.sources[m])) for m in package.compiled}
