"""Facts about one FX node, the same whether it was exported, traced or captured by torch.compile."""

import functools
import inspect
import operator
import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from passwright.fx.graph.torch_internals import (
    C_PACKAGES,
    PUBLIC_PACKAGES,
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    has_kernel,
    registered_op,
    schema_of,
)

CALLS = frozenset({"call_function", "call_method", "call_module"})
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
VALUE_KEYS = ("val", "example_value")
"""Where export and torch.compile keep a node's fake result."""

_OPERATOR_OPS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not"}
_TUPLE_MODULES = (torch.nn.RNNBase, torch.nn.LSTMCell, torch.nn.MultiheadAttention)


def fetch(root: object, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), root) if path else root


def attribute_of(node: Node) -> Any:
    """What a `get_attr` node reads, or a `call_module` node calls."""
    return fetch(node.graph.owning_module, str(node.target))


def nodes_in(argument: Any) -> tuple[Node, ...]:
    if isinstance(argument, Node):
        return (argument,)
    found: list[Node] = []
    map_arg(argument, found.append)
    return tuple(found)


def value_of(node: Node) -> Any:
    """The node's fake result, or None where none was recorded."""
    value = node.meta.get("val")
    return node.meta.get("example_value") if value is None else value


def description_of(node: Node) -> Any:
    """The best that is known of the node's result: a fake, a weight, ShapeProp's record of it, or None."""
    if (value := value_of(node)) is not None:
        return value
    return attribute_of(node) if node.op == "get_attr" else node.meta.get("tensor_meta", node.meta.get("type"))


def op_of(node: Node) -> Any:
    """The registered overload that a node calls, also through one of ExecuTorch's edge ops. None for any other call."""
    return target if isinstance(target := registered_op(node.target), OpOverload) else None


def is_specialised(node: Node) -> bool:
    """Whether recorded shapes hold on every run. In a symbolically traced graph they are only examples."""
    return op_of(node) is not None or "example_value" in node.meta


def layout(value: Any, *, strides: bool = True) -> Hashable:
    """Equal for values that no op can tell apart without reading them. Comparing adds no shape guards."""
    if isinstance(value, tuple | list):
        return tuple(layout(each, strides=strides) for each in value)
    if not isinstance(value, torch.Tensor):
        return _expression(value) if isinstance(value, SYMBOLS) else repr(value)
    shape = tuple(map(_expression, value.shape))
    steps = value.stride() if strides and value.layout == torch.strided else ()
    lazy = (value.is_neg(), value.is_conj()) if strides else ()  # a copy resolves these, and some ops need that
    return value.dtype, value.device, shape, lazy, tuple(_expression(s) for s, size in zip(steps, shape) if size != 1)


def _expression(size: Any) -> Hashable:
    expression: Hashable = size.node.expr if isinstance(size, SYMBOLS) else size
    return expression


def call_key(node: Node) -> Hashable:
    """Equal for nodes that make the same call. Text tells 1 from 1.0 and 0.0 from -0.0, which `==` does not."""
    return node.op, node.target, repr(node.args), repr(node.kwargs)


def source_of(node: Node) -> str | None:
    """The dotted path of the module that the node came from."""
    if node.op == "call_module":
        return str(node.target)
    if not (stack := node.meta.get("nn_module_stack")):
        return None
    path = str(next(reversed(stack.values()))[0])
    if path.startswith(("L[", "G[")):  # torch.compile spells it as Python, from a local or a global
        path = path.partition("]")[2].replace("._modules", "").replace("['", ".").replace("']", "")
        path = path.replace("[", ".").replace("]", "").lstrip(".")
    return path or None


def names_of(node: Node) -> tuple[str, tuple[str, ...]]:
    """The type of a call, and the lower-case names that mean it, the most exact first."""
    target: Any = type(attribute_of(node)) if node.op == "call_module" else node.target
    return _names(registered_op(target))


def quantises(node: Node) -> bool:
    """Whether a call quantises, dequantises, or chooses the scale for that."""
    return any(part in names_of(node)[0] for part in ("quantize", "choose_qparams"))


@functools.lru_cache(maxsize=4096)
def _names(target: Any) -> tuple[str, tuple[str, ...]]:
    if isinstance(target, OpOverload | OpOverloadPacket):
        full = str(target)
        namespace, name = full.split(".")[:2]
        spellings = [full, full.partition(".")[2], f"{namespace}.{name}", f"{namespace}:{name}", name]
    else:
        name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
        package = "Tensor" if isinstance(target, str) else package_of(target)
        full = f"{package}.{name}"
        spellings = [full, full.removeprefix("torch."), name]
        if packet := aten_packet(target):
            spellings += [str(packet), packet.__name__]
    return full, tuple(dict.fromkeys(spelling.lower() for spelling in spellings))


def name_and_package(target: Any) -> tuple[str, str]:
    """Of a function or, given as text, of a tensor's method."""
    return (target, "Tensor") if isinstance(target, str) else (getattr(target, "__name__", ""), package_of(target))


def package_of(target: Any) -> str:
    """The module from which users import a function or a class."""
    if isinstance(target, HigherOrderOperator):
        return "higher_order"
    if getattr(target, "__qualname__", "").startswith(("TensorBase.", "Tensor.")):
        return "Tensor"
    package = getattr(target, "__module__", None) or "builtins"
    if package.startswith("torch.nn.modules."):
        return "torch.nn"
    return {"_operator": "operator", "torch.functional": "torch", **PUBLIC_PACKAGES}.get(package, package)


@functools.lru_cache(maxsize=4096)
def aten_packet(target: Any) -> Any:
    """The ATen op behind a tensor method, an operator or one of torch's functions, if there is one."""
    if isinstance(target, type):
        return None
    name, package = name_and_package(target)
    if package == "operator":
        name = _OPERATOR_OPS.get(name, name)
    elif package not in ("Tensor", "torch", "torch.nn.functional", *C_PACKAGES):
        return None
    packet = getattr(torch.ops.aten, name, None) if name else None
    return packet if isinstance(packet, OpOverloadPacket) and overloads_of(packet) else None


@functools.lru_cache(maxsize=4096)
def overloads_of(packet: Any) -> tuple[Any, ...]:
    """Those that work on tensors. TorchScript adds others, for lists and numbers, under the same names."""
    overloads = (getattr(packet, name) for name in packet.overloads())
    return tuple(each for each in overloads if has_kernel(each))


def candidates_for(node: Node) -> tuple[Any, ...]:
    """The registered ops that a call may run."""
    if overload := op_of(node):
        return (overload,)
    if node.op == "call_module":
        return ()
    packet = node.target if isinstance(node.target, OpOverloadPacket) else aten_packet(node.target)
    return overloads_of(packet) if packet else ()


def argument(node: Node, *names: str) -> Any:
    """The first of these arguments that the call has, with its default. A module's attributes count."""
    for name in names:
        if name in node.kwargs:
            return node.kwargs[name]
        if node.op == "call_module":
            if hasattr(module := attribute_of(node), name):
                return getattr(module, name)
        elif found := _parameters(node.target, candidates_for(node)).get(name):
            position, default = found
            return node.args[position] if position is not None and position < len(node.args) else default
    return None


def position_of(node: Node, name: str) -> int | None:
    """Where the argument of this name stands when it is given by position."""
    return _parameters(node.target, candidates_for(node)).get(name, (None,))[0]


@functools.lru_cache(maxsize=4096)
def _parameters(target: Any, overloads: tuple[Any, ...]) -> dict[str, tuple[int | None, Any]]:
    if inspect.isfunction(target):
        declared = inspect.signature(target).parameters.values()
        return {
            p.name: (at if p.kind is p.POSITIONAL_OR_KEYWORD else None, None if p.default is p.empty else p.default)
            for at, p in enumerate(declared)
        }
    return {
        each.name: (None if each.kwarg_only else at, each.default_value)
        for overload in reversed(overloads)
        for at, each in enumerate(schema_of(overload).arguments)
    }


def bodies_of(node: Node) -> list[GraphModule]:
    """The graphs that a call runs: a submodule, or the branches and bodies of a higher-order op."""
    if node.op == "call_module":
        held = [attribute_of(node)]
    elif op_of(node):
        return []
    else:
        held = [attribute_of(each) for each in node.all_input_nodes if each.op == "get_attr"]
    return [each for each in held if isinstance(each, GraphModule)]


def unpacks(node: Node) -> bool:
    """Whether the node only picks one result of a call that has several. Indexing a tensor does not."""
    if node.target is not operator.getitem and node.target is not getattr:
        return False
    whole, key = node.args[:2]
    return isinstance(whole, Node) and whole.op in CALLS and isinstance(key, int | str) and _has_several_results(whole)


def with_unpackers(node: Node) -> list[Node]:
    return [node, *(each for user in node.users if unpacks(user) for each in with_unpackers(user))]


def _has_several_results(node: Node) -> bool:
    if (value := value_of(node)) is not None:
        return isinstance(value, tuple | list)
    if "type" in node.meta:
        return issubclass(node.meta["type"], tuple | list)
    if bodies := bodies_of(node):
        return isinstance(bodies[0].graph.output_node().args[0], tuple | list)
    if node.op == "call_module":
        return isinstance(attribute_of(node), _TUPLE_MODULES) or argument(node, "return_indices") is True
    results = (schema_of(overload).returns for overload in candidates_for(node))
    several = [len(each) > 1 or isinstance(each[0].type, torch.ListType) for each in results if each]
    # max(x) is a tensor, and max(x, dim) a pair.
    return any(several) and (all(several) or isinstance(argument(node, "dim"), int))


def is_scalar(node: Node) -> bool:
    """Whether the node gives a symbolic float or bool."""
    return type(node.meta.get("val")) in (torch.SymBool, torch.SymFloat)


def is_arithmetic(node: Node) -> bool:
    """Whether the node computes on numbers alone, so that it can be repeated anywhere."""
    numbers = (isinstance(each.meta.get("val"), (*SYMBOLS, int, float)) for each in node.all_input_nodes)
    return node.op == "call_function" and all(numbers)


def scalars_behind(node: Node) -> list[Node]:
    """The nodes that compute its symbolic floats and bools, in order. Its partition will repeat them."""
    scalars = filter(is_scalar, node.all_input_nodes)
    return list(dict.fromkeys(each for scalar in scalars for each in (*scalars_behind(scalar), scalar)))


def tensor_digest(tensor: torch.Tensor) -> Hashable:
    """Equal for equal tensors, across processes."""
    if tensor.is_meta or isinstance(tensor, FakeTensor):
        return layout(tensor)
    dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    # `Tensor.numpy` would mark the user's memory as shared for good.
    raw = np.from_dlpack(dense.resolve_conj().reshape(-1).contiguous().view(torch.uint8).cpu())
    return tensor.dtype, tuple(tensor.shape), zlib.crc32(raw.data)
