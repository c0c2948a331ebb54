"""The side effects of one call. Whatever is not known to be harmless may do anything."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from passwright.fx.graph.nodes import (
    SYMBOLS,
    argument,
    attribute_of,
    candidates_for,
    name_and_package,
    nodes_in,
    op_of,
    package_of,
    value_of,
)
from passwright.fx.graph.torch_internals import (
    Dropout,
    HigherOrderOperator,
    has_hooks,
    has_side_effect,
    schema_of,
)


class Behaviour(NamedTuple):
    views: tuple[Node, ...] = ()
    """The arguments whose memory its result may share."""
    writes: tuple[Node, ...] = ()
    """The arguments whose memory it may change."""
    writes_state: bool = False
    """It may change the tensors of the module that it calls."""
    draws: bool = False
    checks: bool = False
    """It is there to raise, so it stays even though nothing uses it."""
    guards: bool = False
    """What follows may rely on its check."""
    barrier: bool = False
    """Nothing may move across it: it switches a mode, or we don't know what it does."""

    @property
    def pure(self) -> bool:
        return not any(self[1:])


FRESH = Behaviour()
_GUARD = Behaviour(checks=True, guards=True)
_SWITCH = Behaviour(barrier=True)

# These can return an argument or a view of it, and their schemas don't say so.
_QUIET_VIEWS = frozenset({
    "_unsafe_view", "alpha_dropout", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "cartesian_prod",
    "conj_physical", "data", "dequantize", "diff", "dropout", "einsum", "feature_alpha_dropout", "feature_dropout",
    "flatten_dense_tensors", "histogramdd", "lift", "meshgrid", "set_", "sum_to_size", "to_dense", "type_as",
    "unflatten_dense_tensors", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes",
})  # fmt: skip
_METADATA = frozenset({
    "device", "dim", "dtype", "element_size", "is_contiguous", "is_floating_point", "ndim", "ndimension", "nelement",
    "numel", "shape", "size", "storage_offset", "stride", "tolist",
})  # fmt: skip
# These have no ATen op of their name, and at most return a view of their first argument.
_HARMLESS = frozenset({
    "__getitem__", "__rdiv__", "__rmatmul__", "__rmod__", "__rpow__", "__rsub__", "as_tensor", "bfloat16", "bool",
    "byte", "cdouble", "cfloat", "char", "cpu", "cuda", "double", "float", "half", "int", "long", "lu", "new_tensor",
    "short", "tensor", "type", "unique", "unravel_index",
})  # fmt: skip
_IN_PLACE_OPERATORS = frozenset({
    "delitem", "iadd", "iand", "iconcat", "ifloordiv", "ilshift", "imatmul", "imod", "imul", "ior", "ipow", "irshift",
    "isub", "itruediv", "ixor", "setitem",
})  # fmt: skip
_GUARDS = frozenset({"_assert", "_check", "_check_is_size"})
_GUARD_PREFIXES = ("_assert_", "_functional_assert", "_linalg_check", "sym_constrain_range")
_SCALAR_FUNCTIONS = (abs, bool, divmod, float, int, len, pow, round, slice, math.prod, torch.Size)
_RANDOM_FUNCTIONALS = ("dropout", "fractional_max_pool", "gumbel", "multi_head_attention")
_VIEW_MODULES = (torch.nn.Identity, torch.nn.Flatten, torch.nn.Unflatten, Dropout)
_RANDOM_MODULES = (torch.nn.FractionalMaxPool2d, torch.nn.FractionalMaxPool3d)

ENTERS = frozenset({"_enter_autocast", "_enter_inference_mode"})
EXITS = frozenset({"_exit_autocast", "_exit_inference_mode"})


class _Schema(NamedTuple):
    """What the schemas of an op's overloads say between them. An argument is a position and a name."""

    viewed: tuple[tuple[int, str], ...] | None
    """None for all of them."""
    written: tuple[tuple[int, str], ...]
    random: bool
    keeps_statistics: bool
    fixed: Behaviour | None
    """The behaviour, where the arguments don't matter."""


def behaviour_of(node: Node) -> Behaviour:
    """Find the side effects of a call that runs no graph of its own."""
    if overload := op_of(node):
        return _of_op(node, _schema((overload,)))
    if node.op == "call_module":
        return _of_module(node, attribute_of(node))
    if isinstance(node.target, HigherOrderOperator):
        is_functional = node.target.__name__.startswith("auto_functionalized") and not node.is_impure()
        return FRESH if is_functional else opaque(node)
    return _of_function(node)


def opaque(node: Node) -> Behaviour:
    arguments = tuple(node.all_input_nodes)
    return Behaviour(arguments, arguments, writes_state=True, draws=True, barrier=True)


def checks_inputs(node: Node) -> bool:
    """Whether this is the call with which `ExportedProgram.module()` checks its inputs."""
    return node.op == "call_module" and type(attribute_of(node)).__name__ == "GuardsFn"


@functools.lru_cache(maxsize=4096)
def _schema(overloads: tuple[Any, ...]) -> _Schema:
    name = overloads[0].overloadpacket.__name__
    quiet = name in _QUIET_VIEWS and overloads[0].namespace == "aten"
    viewed, written = {}, {}
    for overload in overloads:
        for position, parameter in enumerate(schema_of(overload).arguments):
            key = (-1 if parameter.kwarg_only else position, parameter.name)
            if parameter.alias_info is not None:
                viewed[key] = True
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                written[key] = True
    random = any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
    statistics = any(p.name == "running_mean" for overload in overloads for p in schema_of(overload).arguments)
    fixed = None
    if name == "_assert_tensor_metadata":
        fixed = Behaviour(checks=True)  # it holds or fails whatever the data, so no op relies on it
    elif name.startswith(_GUARD_PREFIXES):
        fixed = _GUARD
    elif not written and any(has_side_effect(o) or not schema_of(o).returns for o in overloads):
        fixed = _SWITCH
    elif not (quiet or viewed or written or random or statistics):
        fixed = FRESH
    return _Schema(None if quiet else tuple(viewed), tuple(written), random, statistics, fixed)


def _of_op(node: Node, schema: _Schema) -> Behaviour:
    if schema.fixed is not None:
        return schema.fixed
    writes = _given(node, schema.written)
    if op_of(node) is torch.ops.aten.detach_.default and _is_literal(writes[0]):
        return Behaviour(views=writes)  # export follows each torch.tensor(...) with this, and it does nothing there
    if schema.keeps_statistics and _updates_statistics(node):
        writes += nodes_in([argument(node, "running_mean"), argument(node, "running_var")])
    draws = schema.random and _may_draw(node)
    if draws:
        writes += nodes_in(node.kwargs.get("generator"))
    views = tuple(node.all_input_nodes) if schema.viewed is None else _given(node, schema.viewed)
    return Behaviour(views, writes, draws=draws)


def _is_literal(node: Node) -> bool:
    if node.op == "get_attr":
        return not attribute_of(node).requires_grad
    return node.target is torch.ops.aten.lift_fresh_copy.default


def _given(node: Node, parameters: tuple[tuple[int, str], ...]) -> tuple[Node, ...]:
    found: tuple[Node, ...] = ()
    for position, name in parameters:
        if 0 <= position < len(node.args):
            found += nodes_in(node.args[position])
        elif node.kwargs:
            found += nodes_in(node.kwargs.get(name, node.kwargs.get("input") if name == "self" else None))
    return found


def _updates_statistics(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    if "no_training" in name or "no_update" in name or "functional" in name:
        return False
    return argument(node, "training", "use_input_stats") is not False


def _may_draw(node: Node) -> bool:
    if argument(node, "train", "training") is False or argument(node, "dropout_p") == 0:
        return False
    return not ("dropout" in str(node.target) and argument(node, "p") == 0)


def _of_function(node: Node) -> Behaviour:
    target = node.target
    name, package = name_and_package(target)
    first = nodes_in(node.args[0] if node.args else node.kwargs.get("input"))
    if package == "operator" and name != "call":
        if name in _IN_PLACE_OPERATORS:
            return FRESH if isinstance(value_of(node), (*SYMBOLS, int, float)) else Behaviour(first, first)
        if any(isinstance(each, tuple | list) for each in node.args) and name == "add":
            return Behaviour(tuple(node.all_input_nodes))
        return Behaviour(first) if name in ("getitem", "pos") else FRESH
    if target is getattr:
        return FRESH if node.args[1] in _METADATA else Behaviour(first)
    if package == "math" or target in _SCALAR_FUNCTIONS:
        return FRESH
    if package == "Tensor" or package.partition(".")[0] == "torch" or candidates_for(node):
        return _of_torch_function(node, name, package, first)
    return opaque(node)


def _of_torch_function(node: Node, name: str, package: str, first: tuple[Node, ...]) -> Behaviour:
    if name in _GUARDS:
        return _GUARD
    if name in ENTERS or name in EXITS or name == "_set_grad_enabled":
        return _SWITCH
    if name in _METADATA or (name.startswith(("sym_", "_sym_")) and not name.startswith(_GUARD_PREFIXES)):
        return FRESH
    if overloads := candidates_for(node):
        found = _of_op(node, _schema(overloads))
    elif name in _HARMLESS or package == "torch.nn.functional":
        found = Behaviour(first)
    else:
        return opaque(node)
    if package == "torch.nn.functional" and any(word in name for word in _RANDOM_FUNCTIONALS):
        found = found._replace(draws=_may_draw(node))
    changed = nodes_in(node.kwargs.get("out"))
    if argument(node, "inplace"):
        changed += first
    if name.startswith("embedding") and argument(node, "max_norm") is not None:
        found = found._replace(writes=nodes_in(argument(node, "weight")))
    return found._replace(views=found.views + changed, writes=found.writes + changed) if changed else found


def _of_module(node: Node, module: torch.nn.Module) -> Behaviour:
    if checks_inputs(node):
        return _GUARD
    parts = list(module.modules())
    if any(has_hooks(part) or package_of(type(part)) != "torch.nn" for part in parts):
        return opaque(node)
    arguments = tuple(node.all_input_nodes)
    draws = any(isinstance(part, _RANDOM_MODULES) or (part.training and _has_dropout(part)) for part in parts)
    in_place = any(getattr(part, "inplace", False) for part in parts)
    in_place = in_place and (draws or not isinstance(module, Dropout))
    views = arguments if in_place or isinstance(module, (*_VIEW_MODULES, torch.nn.Sequential)) else ()
    keeps_statistics = any(part.training and getattr(part, "track_running_stats", False) for part in parts)
    renormalises = any(getattr(part, "max_norm", None) for part in parts)
    return Behaviour(views, arguments if in_place else (), writes_state=keeps_statistics or renormalises, draws=draws)


def _has_dropout(module: torch.nn.Module) -> bool:
    if isinstance(module, Dropout):
        return bool(module.p > 0)
    rate = getattr(module, "dropout", None)
    return isinstance(module, torch.nn.RReLU) or (isinstance(rate, int | float) and rate > 0)
