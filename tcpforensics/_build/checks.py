"""The rules for compiled modules that a static check can enforce."""

import ast
from collections.abc import Iterator

from tcpforensics._build.sources import Package, find_nodes, get_defined_name, get_fields
from tcpforensics.common.installation import get_extension_name


def find_violations(package: Package) -> list[str]:
    """Return one `path:line: message` for each violation."""
    origins: dict[str, str] = {}
    return [
        f"{package.paths[module]}:{node.lineno}: {message}"
        for module in package.compiled
        for node, message in (*_check_syntax(package, module), *_check_names(package, module, origins))
    ]


def _check_syntax(package: Package, module: str) -> Iterator[tuple[ast.stmt | ast.expr | ast.arg, str]]:
    tree, constants = package.trees[module], package.find_constants(module)
    global_names = {*map(get_defined_name, tree.body), *constants}
    global_names |= {a.asname or a.name for origin, a in package.list_imports(module) if origin in package.compiled}
    for node in (n for child in tree.body if get_defined_name(child) not in constants for n in ast.walk(child)):
        match node:
            case ast.Import(is_lazy=1) | ast.ImportFrom(is_lazy=1):
                yield node, "Cython rejects `lazy import`; import inside the function"
            case ast.TypeAlias() | ast.FunctionDef(type_params=[_, *_]) | ast.ClassDef(type_params=[_, *_]):
                yield node, "Cython rejects `type` statements and type parameters; use TypeAlias or TypeVar"
            case ast.ImportFrom(level=level) if level:
                yield node, "relative import; use the absolute module name"
            case ast.Constant(int(value)) if value >= 2**31:
                yield node, f"literal {value} is at least 2**31 and would be a Python object; name it as a constant"
            case ast.Subscript(slice=ast.UnaryOp(ast.USub(), ast.Constant())):
                yield node, f"negative index in `{ast.unparse(node)}`; compiled indexes do not wrap around"
            case ast.arg(name) if name in global_names:
                yield node, f"parameter `{name}` shadows a module-level name"
            case ast.ClassDef(name) if name in package.native:
                for target in find_nodes(node, ast.Attribute):
                    is_own_store = isinstance(target.ctx, ast.Store) and ast.unparse(target.value) == "self"
                    if is_own_store and target.attr not in get_fields(node):
                        yield target, f"field `{target.attr}` is not annotated in the body of {name}"


def _check_names(package: Package, module: str, origins: dict[str, str]) -> Iterator[tuple[ast.stmt, str]]:
    """Classes and imports keep their names in the joined namespace. `origins` maps those seen so far to a module."""
    constants = package.find_constants(module)
    for node in package.trees[module].body:
        names = {node.name: module} if isinstance(node, ast.ClassDef) else {}
        if isinstance(node, ast.ImportFrom) and node.module and node.module not in package.compiled:
            names = {a.asname or a.name: node.module for a in node.names if a.name not in constants}
            for origin, _ in package.list_imports(node.module) if node.module in package.trees else ():
                if origin in package.compiled and get_extension_name(origin) == get_extension_name(module):
                    yield node, f"import cycle: plain module {node.module} imports compiled module {origin}"
        for name, origin in names.items():
            if origins.setdefault(name, origin) != origin:
                yield node, f"`{name}` is defined by both {origins[name]} and {origin}"
