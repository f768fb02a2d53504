"""From the names in a file, which may be any text, to short identifiers."""

import keyword
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ....importer.context import Visit
from ....importer.file import Operator

Scope = tuple[str, ...]

_LONGEST = 48
_READ = 1000  # characters of a name, so that matching stays quick
_TORCH_MODULE = re.compile(r"(?:[\w<>]+\.)+_?[A-Za-z0-9]+(?:_(.*))?")  # a class, and its attribute in the parent
# The last parts of a TensorFlow name say which of the layer's operators or variables it is.
_TENSORFLOW_PART = re.compile(
    r"(Add(V2)?|BatchMatMul(V2)?|BatchNorm(_Fold)?|BiasAdd|Conv2D(_Fold|BackpropInput)?|FakeQuant[A-Za-z]*|"
    r"FusedBatchNorm(V3)?|Identity|(Stateful)?PartitionedCall|MatMul|Mean|Mul|ReadVariableOp|(Leaky)?Relu6?|Tensordot|"
    r"Sigmoid|Tanh|add(_fold)?|batchnorm|bias|conv2d_transpose|convolution|depthwise(_Fold)?|[Kk]ernel|mul|resource|"
    r"weights(_quant)?)(_?\d+)?(_dequantize\d*|:\d+)?"
)
_MEANINGLESS = re.compile(r"(serving_default_output|arith\.|tfl\.|std\.).*|(tensor_?)?\d*")
# For each operator with weights, how the name of the layer that it came from ends.
_TORCH_LAYER = r"\.(Conv|Linear)[^/]*$"
_OWN_NAMES = {
    name: re.compile(rf"/({endings}|BiasAdd)[^/]*(/|$)|{_TORCH_LAYER}")
    for name, endings in {
        "CONV_2D": "Conv2D",
        "DEPTHWISE_CONV_2D": "depthwise(_Fold)?\\d*$",
        "FULLY_CONNECTED": "MatMul",
        "TRANSPOSE_CONV": "conv2d_transpose",
    }.items()
}


def scopes_of(visits: Sequence[Visit]) -> dict[Operator, Scope]:
    """The layer that each operator came from.

    A tensor has the names of all that was fused into it, even of layers that only shared a constant with it. Those
    turn up in many names, so the rarest is taken.
    """
    candidates = {visit.operator: _candidates(visit) for visit in visits}
    counts = Counter(
        scope for operator, scopes in candidates.items() if operator.name in _OWN_NAMES for scope in scopes
    )
    return {operator: min(scopes, key=counts.__getitem__, default=()) for operator, scopes in candidates.items()}


def _candidates(visit: Visit) -> list[Scope]:
    """The likeliest comes first. A result that the converter renamed leaves only its weights to tell."""
    operator, subgraph = visit.operator, visit.subgraph
    own = _OWN_NAMES.get(operator.name)
    tensors = [*operator.outputs[:1], *(operator.inputs[1:2] if own else ())]
    if set(operator.outputs) & set(subgraph.outputs):
        tensors.reverse()
    for index in tensors:
        names = [name[-_READ:] for name in reversed(subgraph.tensors[index].name.split(";"))]
        if own and (scopes := list(dict.fromkeys(filter(None, map(_scope, filter(own.search, names)))))):
            return scopes
        if scope := next(filter(None, map(_scope, names)), ()):
            return [scope]
    return []


def _scope(name: str) -> Scope:
    if _MEANINGLESS.fullmatch(name):
        return ()
    parts = name.split("/")
    if _TORCH_MODULE.fullmatch(parts[-1]) and name.count(".") > 1:
        parts = [match[1] or "" for match in map(_TORCH_MODULE.fullmatch, parts) if match]
    elif len(parts) > 1 or parts[0][0].isupper():
        if _TENSORFLOW_PART.fullmatch(parts[-1]):
            parts.pop()
        # Keras names a layer in lowercase, and may call it `add` or `depthwise`.
        while parts and _TENSORFLOW_PART.fullmatch(parts[-1]) and not parts[-1].islower():
            parts.pop()
    words = [_snake_case(part) for part in parts if not part.endswith("PartitionedCall")]
    return tuple(word for n, word in enumerate(words) if word and (word.isdigit() or word not in words[n - 1 : n]))


def _snake_case(text: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", text).lower()))


def shortened(scopes: Sequence[Scope]) -> list[str]:
    """Without the outer parts that most layers share, such as the network's own name."""
    scopes = list(scopes)
    while True:
        heads = Counter(scope[0] for scope in scopes if len(scope) > 1 and not scope[1][0].isdigit())
        head, count = heads.most_common(1)[0] if heads else ("", 0)
        if 2 * count <= sum(map(bool, scopes)):
            return list(map(_joined, scopes))
        scopes = [
            scope[1:] if scope[1:] and scope[0] == head and not scope[1][0].isdigit() else scope for scope in scopes
        ]


def _joined(scope: Scope) -> str:
    while len(scope) > 1 and len("_".join(scope)) > _LONGEST and not scope[1][0].isdigit():
        scope = scope[1:]
    return "_".join(scope)[: 2 * _LONGEST].rstrip("_")


def identifier(name: str, otherwise: str) -> str:
    """A name that can serve is kept as it is."""
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        name = _snake_case(re.sub(r"^serving_default_|:\d+$", "", name).rpartition("/")[2])[:_LONGEST]
    return name if name[:1].isalpha() else f"{otherwise}_{name}".rstrip("_")


def distinct(names: Iterable[str], taken: Collection[str]) -> list[str]:
    """A name that is free is kept. The others are numbered, and never take a name that comes later."""
    names = list(names)
    wanted, used, numbers = set(names), {*taken, *keyword.kwlist}, Counter[str]()
    results = []
    for name in names:
        result = name
        while result in used or (result != name and result in wanted):
            numbers[name] += 1
            result = f"{name}_{numbers[name]}"
        used.add(result)
        results.append(result)
    return results
