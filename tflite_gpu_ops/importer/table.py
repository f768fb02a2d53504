"""The table of lowerings. Its keys are the supported operators."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from .builder import Builder
from .checks import require
from .consistency import check_consistent
from .file import DTYPES, ModelFile, Operator, Subgraph
from .versions import newest_version

FLOAT = ("float32",)
BYTES = "int8", "uint8"
QUANTIZED = *BYTES, "int16"
INDICES = "int32", "int64"
ANY = tuple(name for name in DTYPES if name not in ("int2", "int4", "resource"))

Types = tuple[str, ...]
Function = Callable[[Builder], None]


@dataclass(frozen=True)
class Lowering:
    function: Function
    options_type: str
    types: frozenset[Types] | None  # those of the inputs at `positions`, then that of the result; None for any
    positions: Sequence[int]

    def types_of(self, operator: Operator, subgraph: Subgraph) -> Types:
        if self.types is None:
            return ()
        indices = [operator.inputs[at] for at in self.positions if at < len(operator.inputs)] + [*operator.outputs[:1]]
        is_whole = len(indices) > len(self.positions) and min(indices) >= 0
        require(is_whole, f"the file is damaged: a {operator.name} lacks a tensor")
        return tuple(subgraph.tensors[index].type for index in indices)


LOWERINGS: dict[str, Lowering] = {}


def lowers(
    name: str, options_type: str, types: Iterable[Types] | None, at: Sequence[int] | None = None
) -> Callable[[Function], Function]:
    """`types` start with those of the leading inputs, or of those `at` other positions."""
    served = None if types is None else frozenset(types)

    def register(function: Function) -> Function:
        positions = at or range(len(next(iter(served or [()]))) - 1)
        LOWERINGS[name] = Lowering(function, options_type, served, positions)
        return function

    return register


def same(names: Iterable[str], inputs: int = 1) -> list[Types]:
    return [(name,) * (inputs + 1) for name in names]


def unsupported_operators(file: ModelFile) -> list[str]:
    refusals = {_refusal(operator, subgraph) for subgraph in file.subgraphs for operator in subgraph.operators}
    return sorted(filter(None, refusals))


def check_supported(file: ModelFile) -> None:
    names = {operator.name for subgraph in file.subgraphs for operator in subgraph.operators}
    is_compiled = "custom operator 'edgetpu-custom-op'" in names - LOWERINGS.keys()
    require(not is_compiled, "this file is compiled for an Edge TPU; use the one that went into the compiler")
    unsupported = unsupported_operators(file)
    advice = "".join(
        text
        for start, text in (
            ("custom operator 'Flex", "; Flex operators need TensorFlow itself"),
            ("custom operator", "; register_custom_op can serve a custom one"),
        )
        if any(name.startswith(start) for name in unsupported)
    )
    require(not unsupported, f"unsupported operators: {', '.join(unsupported)}{advice}")
    for subgraph in file.subgraphs:
        check_consistent(subgraph)


def _refusal(operator: Operator, subgraph: Subgraph) -> str | None:
    if operator.name not in LOWERINGS:
        return operator.name
    lowering, newest = LOWERINGS[operator.name], newest_version(operator.name)
    is_served_by_user = operator.name.startswith("custom operator") and lowering.types is None
    if operator.version > newest and not is_served_by_user:
        return f"{operator.name} (version {operator.version}; LiteRT's newest is {newest})"
    types = lowering.types_of(operator, subgraph)
    if lowering.types is not None and types not in lowering.types:
        return f"{operator.name} ({', '.join(types[:-1])} -> {types[-1]})"
    strange = {subgraph.tensors[index].type for index in (*operator.inputs, *operator.outputs) if index >= 0} - {
        *DTYPES
    }
    return f"{operator.name} ({', '.join(sorted(strange))})" if strange else None
