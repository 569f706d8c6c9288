"""Read an MMDetection config, which is Python, without running it.

Literals, `dict(...)`, arithmetic and references to earlier or inherited values are worked out. Anything else, and any
variable that another kind of statement could change, becomes `Unknown`. That is an error only if it is needed.
"""

import ast
import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deploycc.checkpoints.settings import MAX_CONFIG_BYTES, check_extent
from deploycc.errors import InputError
from deploycc.files import read_text

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_MAX_DEPTH = 20  # Of inheritance.
_MAX_ITEMS = 20_000  # In a list or string that `+` makes.

Config = dict[str, Any]


@dataclass(frozen=True)
class Unknown:
    code: str


def merged(base: Config, changes: Config) -> Config:
    """Dictionaries merge key by key, unless the newer one has `_delete_=True`."""
    result = dict(base)
    for key, value in changes.items():
        if isinstance(value, dict):
            inherited = {} if value.get("_delete_") else result.get(key)
            own = {name: item for name, item in value.items() if name != "_delete_"}
            value = (
                inherited
                if isinstance(inherited, Unknown)
                else merged(inherited if isinstance(inherited, dict) else {}, own)
            )
        result[key] = value
    return result


def read_config(path: Path, depth: int = 0) -> Config:
    return parse_config(read_text(path, "config", MAX_CONFIG_BYTES), str(path), path.parent, depth)


def parse_config(text: str, name: str, folder: Path | None = None, depth: int = 0) -> Config:
    """`folder` is what the files in `_base_` are relative to."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Of backslashes in Windows paths.
            statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"The config {name} is not valid Python ({error}). Correct it.") from None
    try:
        return _carry_out(statements, name, folder, depth)
    except RecursionError:
        raise InputError(f"The config {name} is nested too deeply. Write out its values.") from None


def _carry_out(statements: list[ast.stmt], name: str, folder: Path | None, depth: int) -> Config:
    own: Config = {}
    inherited: Config = {}
    for statement in statements:
        match statement:
            case ast.Assign(targets=[ast.Name(id="_base_")], value=files):
                inherited = _inherit(_value(files, own), name, folder, depth)
                own["_base_"] = inherited
            case ast.Assign(targets=[ast.Name(id=variable)], value=value):
                own[variable] = _value(value, own)
            case ast.With() | ast.ImportFrom(level=1 | 2 | 3):
                raise InputError(f"The config {name} inherits by importing. Give the whole config that training wrote.")
            case _ if not _assign_inside(statement, own):
                _forget(statement, own)
    check_extent([inherited, own], name)
    return merged(inherited, {key: value for key, value in own.items() if key != "_base_"})


def _inherit(files: Any, name: str, folder: Path | None, depth: int) -> Config:
    files = files if isinstance(files, list | tuple) else [files]
    if folder is None or depth > _MAX_DEPTH or not all(isinstance(f, str) and _is_file_name(f) for f in files):
        raise InputError(
            f"The `_base_` of the config {name} cannot be followed. Give the whole config that training wrote."
        )
    return {key: value for file in files for key, value in read_config(folder / file, depth + 1).items()}


def _is_file_name(text: str) -> bool:
    return text.isprintable() and "::" not in text  # `mmdet::` names a file of an installed package.


def _assign_inside(statement: ast.stmt, scope: Config) -> bool:
    """Carry out `a.b[0].c = value`, if that is what the statement is."""
    match statement:
        case ast.Assign(targets=[ast.Attribute() | ast.Subscript() as target], value=value):
            key = target.attr if isinstance(target, ast.Attribute) else _value(target.slice, scope)
            try:
                _value(target.value, scope)[key] = _value(value, scope)
            except (TypeError, LookupError):
                return False
            return True
    return False


def _forget(statement: ast.stmt, scope: Config) -> None:
    unknown = Unknown(ast.unparse(statement).splitlines()[0])
    for node in ast.walk(statement):
        match node:
            case ast.Attribute(value=ast.Name(id="_base_"), attr=key) if isinstance(scope.get("_base_"), dict):
                scope["_base_"][key] = unknown
            case ast.Name(id=variable) if variable != "_base_":
                scope[variable] = unknown


def _value(node: ast.expr, scope: Config) -> Any:
    try:
        return _evaluate(node, scope)
    except (TypeError, LookupError, ArithmeticError, ValueError):
        return Unknown(ast.unparse(node))


def _evaluate(node: ast.expr, scope: Config) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=variable):
            return scope[variable]
        case ast.List(elts=items) | ast.Tuple(elts=items) if not any(isinstance(i, ast.Starred) for i in items):
            return [_value(item, scope) for item in items]
        case ast.Set(elts=[ast.Set(elts=[inner])]):  # {{_base_.name}}
            return _evaluate(inner, scope)
        case ast.Dict(keys=keys, values=values):
            return _mapping([key and _evaluate(key, scope) for key in keys], values, scope)
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return _mapping([keyword.arg for keyword in keywords], [keyword.value for keyword in keywords], scope)
        case ast.Attribute(value=owner, attr=key):
            return _evaluate(owner, scope)[key]
        case ast.Subscript(value=owner, slice=key):
            return _evaluate(owner, scope)[_evaluate(key, scope)]
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, scope)
        case ast.BinOp(left=left, op=op, right=right):
            a, b = _evaluate(left, scope), _evaluate(right, scope)
            numbers = all(isinstance(x, int | float) and abs(x) < 1e18 for x in (a, b))
            if numbers or (isinstance(op, ast.Add) and len(a) + len(b) <= _MAX_ITEMS):
                return _ARITHMETIC[type(op)](a, b)
    raise ValueError


def _mapping(keys: list[Any], values: list[ast.expr], scope: Config) -> Config:
    """A key of None is `**value`."""
    result: Config = {}
    for key, value in zip(keys, values, strict=True):
        result |= _evaluate(value, scope) if key is None else {key: _value(value, scope)}
    return result
