"""How a kernel's source reaches the processes that compile and interpret it.

A built-in kernel is named as `module:function`. A user's may live in a script or a notebook, which a child must not
run again, so its text is sent along, and a plan holds only the text's digest. A digest means something only to the
process that was handed the live function: a plan that was read from a file can name no code.
"""

import ast
import hashlib
import importlib
import inspect
import linecache
import pickle
import sys
import textwrap
from collections.abc import Iterable, Mapping
from functools import cache
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

from deploycc.errors import InputError, UnavailableError, first_line
from deploycc.plans.schema import Kernel

USER = "user:"


class Code(NamedTuple):
    """A Triton function, and what the global names in it stand for."""

    name: str
    text: str
    scope: tuple[tuple[str, "Code | str | bytes"], ...]  # A function, a name to import, or a pickled constant.


_handed: dict[str, Code | str] = {}


def hand_over(kernel: Any) -> str:
    """The `source` for a function with `@triton.jit`, or for the `module:function` that a live op names."""
    code = kernel if isinstance(kernel, str) else _capture(kernel)
    name = code.rpartition(":")[2] if isinstance(code, str) else code.name
    source = f"{USER}{hashlib.sha256(repr(code).encode()).hexdigest()[:16]}:{name}"
    _handed[source] = code
    return source


def bind(kernel: Any, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """A launch's arguments in the kernel's order, with its defaults, and the names of its compile-time constants."""
    function = _function(kernel)
    signature = inspect.signature(function)
    try:
        bound = signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"The launch does not fit the kernel {function.__name__}: {error}.") from None
    bound.apply_defaults()
    constants = {name for name, parameter in signature.parameters.items() if "constexpr" in str(parameter.annotation)}
    for name, value in bound.arguments.items():
        for kind in (type(item).__name__ for item in (value if isinstance(value, tuple | list) else [value])):
            if kind not in (("bool", "int", "float") if name in constants else ("Buffer", "Size", "int")):
                raise InputError(
                    f"The argument {name} of {function.__name__} cannot be a {kind}. A `tl.constexpr` parameter takes "
                    "numbers that are fixed at export, and any other takes buffers, integers and sizes that vary."
                )
    return bound.arguments, constants


def _is_jit(value: Any) -> bool:
    return type(value).__name__ in ("JITFunction", "InterpretedFunction")


def _function(kernel: Any) -> Any:
    if not _is_jit(kernel):
        raise InputError(
            f"A kernel must be a function with `@triton.jit` as its only decorator, and this is a "
            f"{type(kernel).__name__}. In place of autotuning, pass block sizes and `warps` to `launch`."
        )
    return kernel.fn


def _capture(kernel: Any) -> Code:
    function = _function(kernel)
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.decorator_list = []
    names = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
    names -= {*function.__code__.co_varnames, function.__name__}
    visible = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    scope = tuple((name, _portable(name, visible[name])) for name in sorted(names & visible.keys()))
    return Code(function.__name__, ast.unparse(definition) + "\n", scope)


def _portable(name: str, value: Any) -> Code | str | bytes:
    if isinstance(value, ModuleType):
        return value.__name__
    if _is_jit(value):
        home = value.fn.__module__
        return f"{home}:{value.fn.__name__}" if home.startswith(("triton.", "deploycc.")) else _capture(value)
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"A kernel uses the global {name!r}, which cannot be passed to the compiler: {first_line(error)}. "
            "Pass it as a `tl.constexpr` argument."
        ) from None


def sources_of(kernels: Iterable[Kernel]) -> dict[str, Code | str]:
    """What a child must `receive` before it can find these kernels."""
    wanted = [kernel.source for kernel in kernels if kernel.source.startswith(USER)]
    for source in wanted:
        if source not in _handed:
            raise UnavailableError(
                f"The kernel {source.rpartition(':')[2]!r} is a user's own, and a bundle holds it only compiled for "
                "GPUs, so the interpreter cannot run it. Use another backend, and `deploycc.ops.check` for the kernel."
            )
    return {source: _handed[source] for source in wanted}


def receive(sources: Mapping[str, Code | str]) -> None:
    _handed.update(sources)


def kernel_function(source: str) -> Any:
    """Runs in a child."""
    return _revive(_handed[source] if source.startswith(USER) else source)


@cache
def _revive(item: Code | str | bytes) -> Any:
    if isinstance(item, bytes):
        return pickle.loads(item)
    if isinstance(item, str):
        return resolve_name(item) if ":" in item else importlib.import_module(item)
    import triton

    # Triton reads a function's text through `inspect`, which finds it in the line cache.
    module = ModuleType(f"kernel_{hashlib.sha256(repr(item).encode()).hexdigest()[:16]}")
    sys.modules[module.__name__] = module
    path, text = f"<{module.__name__}>", f"from __future__ import annotations\n@_jit\n{item.text}"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    # The interpreter takes over the language only if a global is the language's module.
    vars(module).update({name: _revive(value) for name, value in item.scope}, _jit=triton.jit, _tl=triton.language)
    exec(compile(text, path, "exec"), vars(module))
    return getattr(module, item.name)
