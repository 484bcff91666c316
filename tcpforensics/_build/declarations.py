"""Derives Cython and C declarations from annotations."""

import ast
from collections.abc import Iterator

from tcpforensics._build.sources import Package, find_nodes, get_defined_name, get_fields, mangle_name
from tcpforensics.common.installation import get_extension_name

VIEW_TYPES = {"Int64View": "long long[::1]", "Float64View": "double[::1]", "ByteView": "const unsigned char[::1]"}
BUILTIN_TYPES = ("bytes", "bytearray", "list", "dict")
C_TYPES = {"int": "long long", "float": "double", "bool": "bint"} | VIEW_TYPES | {name: name for name in BUILTIN_TYPES}
FIELD_KINDS = {"long long": "INT64", "double": "DOUBLE", "bint": "FLAG"} | dict.fromkeys(VIEW_TYPES.values(), "VIEW")
# Without an error value, every call is followed by a call to PyErr_Occurred.
EXCEPT = {"long long": " except? <long long>-1", "double": " except? -1", "bint": " except? -1", "int": " except -1"}
UNCHECKED = ast.parse("cython.boundscheck(False)", mode="eval").body


def get_c_type(annotation: ast.expr | None, package: Package) -> str:
    match annotation:
        case ast.Name(name) | ast.BinOp(ast.Name(name), right=ast.Constant(None)) if name in package.native:
            return name
        case ast.Name(name) | ast.Subscript(ast.Name(name)):
            return C_TYPES.get(name, "object")
    return "object"


def get_result_type(node: ast.FunctionDef, package: Package) -> str:
    """A function annotated `-> None` returns an error status in C."""
    return "int" if isinstance(node.returns, ast.Constant) else get_c_type(node.returns, package)


def is_c_function(node: ast.FunctionDef) -> bool:
    """C cannot express special methods, decorators, closures, or variadic and keyword-only parameters."""
    is_decorated = any(decorator is not UNCHECKED for decorator in node.decorator_list)
    closures = (ast.Lambda, ast.GeneratorExp, ast.Yield, ast.YieldFrom, ast.FunctionDef)
    has_closure = any(isinstance(n, closures) for n in ast.walk(node) if n is not node)
    is_variadic = node.args.vararg or node.args.kwarg or node.args.kwonlyargs
    return not (node.name.startswith("__") or is_decorated or has_closure or is_variadic)


def declare_functions(parent: ast.Module | ast.ClassDef, package: Package) -> Iterator[str]:
    prefix, modifier = ("    ", "inline ") if isinstance(parent, ast.ClassDef) else ("", "")
    for node in parent.body:
        if isinstance(node, ast.FunctionDef) and is_c_function(node):
            types = {get_defined_name(n): get_c_type(n.annotation, package) for n in find_nodes(node, ast.AnnAssign)}
            if local_types := ", ".join(f"{name}={c_type}" for name, c_type in types.items() if name):
                yield f"{prefix}@cython.locals({local_types.replace('long long', 'cython.longlong')})"
            args = [f"{get_c_type(a.annotation, package)} {a.arg}" if a.annotation else a.arg for a in node.args.args]
            for index in range(len(node.args.defaults)):
                args[-1 - index] += "=*"
            keyword, result = "cdef" if node.name.startswith("_") else "cpdef", get_result_type(node, package)
            yield f"{prefix}{keyword} {modifier}{result} {node.name}({', '.join(args)}){EXCEPT.get(result, '')}"


def declare_module(package: Package, module: str, rewritten: ast.Module) -> Iterator[str]:
    """Yield the `.pxd` lines of `module`."""
    for name, value in package.find_constants(module).items():
        c_type, literal = ("double", repr(value)) if isinstance(value, float) else ("long long", f"{value:d}LL")
        yield f'cdef extern from *:\n    const {c_type} {mangle_name(module, name)} "({literal})"'
    yield from declare_functions(rewritten, package)
    for node in find_nodes(rewritten, ast.ClassDef):
        if node.name in package.native:
            yield f"@cython.final\ncdef class {node.name}:\n    pass"
            for name, annotation in get_fields(package.classes[node.name]).items():
                c_type = get_c_type(annotation, package)
                yield f'    cdef {"public " * (c_type in VIEW_TYPES.values())}{c_type} {name} "field_{name}"'
            yield from declare_functions(node, package)


def declare_field_table(package: Package, extension: str) -> Iterator[str]:
    """Yield the C lines of the table that fields.h reads."""
    struct = "struct __pyx_obj_" + "".join(f"{len(part)}{part}_" for part in extension.split("."))
    yield "static Field FIELDS[] = {"
    for owner in (name for name, module in package.native.items() if get_extension_name(module) == extension):
        for name, annotation in get_fields(package.classes[owner]).items():
            c_type, offset = (get_c_type(annotation, package), f"offsetof({struct}{owner}, field_{name})")
            yield f'{{"{owner}", "{name}", "{c_type}", FIELD_{FIELD_KINDS.get(c_type, "OBJECT")}, {offset}}},'
    yield "{NULL}};\nstatic Field *get_field_table(void) { return FIELDS; }"
