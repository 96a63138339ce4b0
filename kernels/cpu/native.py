"""Turns annotated Python functions into machine code, cached on disk."""

import inspect
import operator
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from tailrace.kernels.cpu.code_cache import CodeCache

# Annotations carry the Numba type. A null pointer stands for an absent operand.
Floats: TypeAlias = Annotated[Any, types.CPointer(types.float32)]
Ints: TypeAlias = Annotated[Any, types.CPointer(types.int32)]
Longs: TypeAlias = Annotated[Any, types.CPointer(types.int64)]
Shorts: TypeAlias = Annotated[Any, types.CPointer(types.uint16)]
Address: TypeAlias = Annotated[Any, types.int64]  # in bytes, where the type depends on a format

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()

# What Numba compiles for: the host, unless NUMBA_CPU_FEATURES names another CPU.
FEATURES = {
    flag[1:] for flag in cpu_target.target_context.codegen().magic_tuple()[2].split(",") if "+" in flag
}
AVX512 = "avx512dq" in FEATURES

OPTIONS = {"error_model": "numpy", "_nrt": False}
inlined: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.njit(
    forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS
)


def numba_type(annotation: Any) -> Any:
    plain = {int: types.int64, bool: types.boolean, float: types.float32, None: types.void}
    return annotation.__metadata__[0] if hasattr(annotation, "__metadata__") else plain[annotation]


def signature_of(function: Callable[..., Any], skip: int = 0) -> Any:
    declared = inspect.signature(function)
    parameters = [numba_type(parameter.annotation) for parameter in list(declared.parameters.values())[skip:]]
    return numba_type(declared.return_annotation)(*parameters)


def define(
    key: Any, signature: Any, emit: Callable[..., Any], applies: Callable[..., bool] = lambda *_: True
) -> None:
    """Makes compiled calls of `key` cast their arguments and run `emit` on an LLVM builder."""

    def generic(self: Any, arguments: tuple[Any, ...], keywords: Any) -> Any:
        return signature if applies(*arguments) else None

    infer_global(key, types.Function(type("Template", (AbstractTemplate,), {"key": key, "generic": generic})))
    lower_builtin(key, *signature.args)(lambda context, builder, _, values: emit(builder, *values))


def primitive(emit: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM instructions. Compiled code calls it without the builder."""
    define(emit, signature_of(emit, skip=1), emit)
    return emit


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def call_address(builder: Any, address: Any, *arguments: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)


def define_pointer(kind: Any) -> None:
    """Pointer arithmetic and null tests, as in C."""
    define(
        operator.add,
        kind(kind, types.int64),
        lambda builder, pointer, count: builder.gep(pointer, [count]),
        lambda left, right: left == kind,
    )
    define(bool, types.boolean(kind), cgutils.is_not_null, lambda value: value == kind)


for annotation in (Floats, Ints, Longs, Shorts):
    define_pointer(numba_type(annotation))


@primitive
def floats_at(builder: Any, address: Address) -> Floats:
    return builder.inttoptr(address, F32.as_pointer())


@primitive
def ints_at(builder: Any, address: Address) -> Ints:
    return builder.inttoptr(address, I32.as_pointer())


@primitive
def shorts_at(builder: Any, address: Address) -> Shorts:
    return builder.inttoptr(address, I16.as_pointer())


class Native:
    """A function with the C calling convention, compiled or read from disk on first use."""

    def __init__(self, function: Callable[..., None], signature: Any = None):
        self.function = function
        self.signature = signature or signature_of(function)
        self.parameters = list(inspect.signature(function).parameters)

    @cached_property
    def compiled(self) -> Any:
        signature = self.signature.args, self.signature.return_type
        compiled = CFunc(self.function, signature, locals={}, options=OPTIONS)
        compiled._cache = CodeCache(self.function)  # type: ignore[attr-defined]
        compiled.compile()
        return compiled

    @property
    def address(self) -> int:
        return self.compiled.address
