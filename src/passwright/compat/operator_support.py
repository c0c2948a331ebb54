"""In place of `torch.fx.passes.operator_support`. These objects also work in `passwright.partition`."""

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.passes.shape_prop import TensorMetadata
from torch.fx.passes.tools_common import get_node_target

from passwright.fx.graph.nodes import CALLS, description_of

__all__ = ["OpSupports", "OperatorSupport", "OperatorSupportBase", "any_chain", "chain", "create_op_support"]

Submodules = Mapping[str, torch.nn.Module]
IsNodeSupported = Callable[[Submodules, Node], bool]
TargetTypeName = str
SupportedArgumentDTypes = tuple[Sequence[Sequence[torch.dtype] | None], Mapping[str, Sequence[torch.dtype]]] | None
SupportDict = Mapping[TargetTypeName, SupportedArgumentDTypes]


class OperatorSupportBase(abc.ABC):
    """Says whether a backend takes a node."""

    @abc.abstractmethod
    def is_node_supported(self, submodules: Submodules, node: Node) -> bool:
        raise NotImplementedError


class OperatorSupport(OperatorSupportBase):
    """A table from target names to None, for any dtypes, or to the dtypes allowed by position and by keyword."""

    def __init__(self, support_dict: SupportDict | None = None) -> None:
        self._support_dict = support_dict or {}

    def is_node_supported(self, submodules: Submodules, node: Node) -> bool:
        if node.op not in CALLS:
            return True
        if (target := get_node_target(submodules, node)) not in self._support_dict:
            return False
        by_position, by_keyword = self._support_dict[target] or ((), {})
        limits = [*zip(node.args, by_position), *((node.kwargs.get(key), by_keyword[key]) for key in by_keyword)]
        return all(dtypes is None or _dtype(each) in dtypes for each, dtypes in limits if isinstance(each, Node))


class _Function(OperatorSupportBase):
    def __init__(self, function: IsNodeSupported) -> None:
        self._function = function

    def is_node_supported(self, submodules: Submodules, node: Node) -> bool:
        return self._function(submodules, node)


def create_op_support(is_node_supported: IsNodeSupported) -> OperatorSupportBase:
    """Support that a function `(submodules, node)` decides."""
    return _Function(is_node_supported)


def chain(*op_support: OperatorSupportBase) -> OperatorSupportBase:
    """The nodes that all of these take."""
    return _Function(lambda submodules, node: all(each.is_node_supported(submodules, node) for each in op_support))


def any_chain(*op_support: OperatorSupportBase) -> OperatorSupportBase:
    """The nodes that any of these takes."""
    return _Function(lambda submodules, node: any(each.is_node_supported(submodules, node) for each in op_support))


class OpSupports:
    """Ready-made refusals, to be chained."""

    @classmethod
    def decline_if_input_dtype(cls, dtype: torch.dtype) -> OperatorSupportBase:
        return _Function(lambda _, node: dtype not in map(_dtype, node.all_input_nodes))

    @classmethod
    def decline_if_node_in_names(cls, disallow_set: Collection[str]) -> OperatorSupportBase:
        return _Function(lambda _, node: node.name not in disallow_set)


def _dtype(node: Node) -> Any:
    """The dtype of a tensor, or the type of any other value."""
    described = description_of(node)
    if described is None:
        raise KeyError(f"the dtype of '{node.name}' is not recorded; export the program, or run ShapeProp on it")
    if isinstance(described, torch.Tensor | TensorMetadata):
        return described.dtype
    return node.meta.get("type", type(described))
