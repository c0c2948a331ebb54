"""What a program takes: its inputs as the verifier names them, and the sizes that it accepts."""

import functools
import inspect
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.passes.shape_prop import TensorMetadata

from passwright.base.errors import InputError, first_line
from passwright.base.interval import Interval
from passwright.fx.analysis.thresholds import landmarks_of
from passwright.fx.graph.nodes import SYMBOLS, argument, attribute_of, names_of, nodes_in, value_of
from passwright.fx.graph.program import Program
from passwright.fx.graph.torch_internals import example_sizes, pytree, subtrees
from passwright.fx.io.arrays import laid_out_like, numpy_dtype, to_numpy, to_tensor
from passwright.verification.executable import Values
from passwright.verification.harness import InputSpec
from passwright.verification.inputs.feeds import conformed
from passwright.verification.inputs.sample_files import SampleFile, read_sample

_KEEP_INDICES = frozenset({
    "_to_copy", "_unsafe_view", "clone", "contiguous", "expand", "flatten", "long", "permute", "reshape", "select",
    "slice", "squeeze", "t", "to", "transpose", "unsqueeze", "view",
})  # fmt: skip
_SIZES_TRIED = 64
_BY_STARS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Inputs:
    """A program's inputs. A feed holds tensors as arrays by argument name, and any other value as it is."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._spec = functools.cache(self._new_spec)
        self.nodes = {str(node.target).lstrip("*"): node for node in program.inputs()}
        self._tensors = {name: found for name, node in self.nodes.items() if (found := _tensor(node)) is not None}
        sizes = (size for tensor in self._tensors.values() for size in tensor.shape)
        self._dynamic = {str(size.node.expr): size.node for size in sizes if _is_dynamic(size)}

    def specs(self) -> list[InputSpec]:
        """The inputs that a feed must hold. The others have defaults, or follow from shapes."""
        return [self._spec(name, node) for name, node in self.nodes.items() if self._is_required(name)]

    def feed(self, given: Any) -> Values:
        """Read a file, a mapping by name, a tuple by position, a pair of both, or one tensor."""
        if isinstance(given, str | os.PathLike):
            given = read_sample(given, self.nodes)
        if isinstance(given, SampleFile):
            stored = given.contents([name for name in self.nodes if self._is_required(name)])
            return self._conformed(stored) if isinstance(stored, dict) else conformed(given, self.specs())
        if isinstance(given, Mapping):
            has_all = all(name in given for name in self.nodes if self._is_required(name))
            flat = (has_all or given.keys() <= self.nodes.keys()) and all(map(pytree.tree_is_leaf, given.values()))
            return self._conformed(
                dict(given) if flat or not self._program.input_structure() else self._bind((), given)
            )
        args = tuple(given) if isinstance(given, tuple | list) else (given,)
        is_pair = len(args) == 2 and isinstance(args[0], tuple) and isinstance(args[1], dict)
        return self._conformed(self._bind(*args) if is_pair else self._bind(args, {}))

    def arguments(self, feed: Values) -> list[Any]:
        """A fresh value for each placeholder, in order."""
        sizes = {
            str(size.node.expr): actual
            for name, tensor in self._tensors.items()
            for size, actual in zip(tensor.shape, np.shape(feed.get(name, ())))
            if _is_dynamic(size)
        }
        return [self._argument(name, feed, sizes) for name in self.nodes]

    def nearest_sizes(self, wanted: dict[str, int]) -> dict[str, int]:
        """Find the nearest sizes within the ranges and guards. Dimensions such as `2*s0` follow their symbols."""
        symbols = sorted({s for size in self._dynamic.values() for s in size.expr.free_symbols}, key=str)
        if not symbols:
            return wanted
        shapes = next(iter(self._dynamic.values())).shape_env
        ranges = {**shapes.var_to_range, **self._program.range_constraints()}
        guards = [guard.expr for guard in shapes.guards]
        guards += [each.expr for asserts in shapes.deferred_runtime_asserts.values() for each in asserts]
        guards += [
            (size.expr >= limits.lower) & (size.expr <= min(limits.upper, 2**62))
            for size in self._dynamic.values()
            if (limits := ranges.get(size.expr)) is not None
        ]
        chosen: dict[Any, int] = {}
        for symbol in symbols:
            open_guards = [each for guard in guards if (each := guard.xreplace(chosen)) not in (True, False)]
            decided = [guard for guard in open_guards if guard.free_symbols == {symbol}]
            low, high = max(int(ranges[symbol].lower), 1), int(min(ranges[symbol].upper, 2**62))
            start = min(max(wanted.get(str(symbol), 4), low), high)
            near = (size for size in _outward(start) if low <= size <= high)
            fitting = (size for size in near if all(guard.subs(symbol, size) for guard in decided))
            chosen[symbol] = next(fitting, int(example_sizes(shapes).get(symbol, start)))
        return wanted | {name: int(size.expr.subs(chosen)) for name, size in self._dynamic.items()}

    def _is_required(self, name: str) -> bool:
        node = self.nodes[name]
        if name in self._tensors:
            return True
        return not (node.args or value_of(node) is not None or "val" in node.meta or str(node.target).startswith("*"))

    def _new_spec(self, name: str, node: Node) -> InputSpec:
        bound = min(self._table_sizes(node), default=None)
        if (tensor := self._tensors.get(name)) is None:
            return InputSpec(name, np.dtype(np.float32 if bound is None else np.int64), None, bound)
        dims = tuple(str(size.node.expr) if _is_dynamic(size) else int(size) for size in tensor.shape)
        landmarks = landmarks_of(node, self._program, is_integer=not tensor.dtype.is_floating_point)
        limits = None if bound is None else Interval(0, bound - 1)
        return InputSpec(name, numpy_dtype(tensor.dtype), dims, bound, landmarks=landmarks, limits=limits)

    def _table_sizes(self, node: Node) -> Iterator[int]:
        """The size of each table that the value indexes, also once it is reshaped."""
        waiting = [node]
        while waiting:
            indices = waiting.pop()
            for user in (user for user in indices.users if user.op != "output"):
                names = names_of(user)[1]
                if not _KEEP_INDICES.isdisjoint(names) and user.args[:1] == (indices,):
                    waiting.append(user)
                elif isinstance(size := self._indexed_size(user, names, indices), int):
                    yield size

    def _indexed_size(self, user: Node, names: tuple[str, ...], indices: Node) -> Any:
        if user.op == "call_module":
            return getattr(attribute_of(user), "num_embeddings", None)
        table: Any = user.args[0] if user.args else None
        if "embedding" in names or "embedding_bag" in names:
            table, axis = argument(user, "weight"), 0
        elif "gather" in names or "index_select" in names:
            axis = argument(user, "dim")
        elif ("aten.index" in names or "getitem" in names) and indices in nodes_in(user.args[1]):
            key = user.args[1]
            axis = key.index(indices) if isinstance(key, tuple | list) and indices in key else 0
        else:
            return None
        if not isinstance(table, Node) or table is indices:
            return None
        known = self._program.state_behind(table) if _tensor(table) is None else _tensor(table)
        return known.shape[axis] if hasattr(known, "shape") and -len(known.shape) <= axis < len(known.shape) else None

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            if (structure := self._program.input_structure()) is not None:
                return dict(zip(self.nodes, _leaves(structure, args, kwargs)))
            is_recorded = all(value_of(node) is not None for node in self.nodes.values())
            if is_recorded and not kwargs and len(args) == len(self._tensors) < len(self.nodes):
                return dict(zip(self._tensors, args))  # torch.compile's sizes follow from the tensors
            kinds = {name: _BY_STARS[str(node.target).count("*")] for name, node in self.nodes.items()}
            parameters = [inspect.Parameter(name, kind) for name, kind in kinds.items()]
            signature = inspect.Signature(sorted(parameters, key=lambda each: each.kind))
            return dict(signature.bind_partial(*args, **kwargs).arguments)
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(f"the inputs don't fit the model's {list(self.nodes)}: {first_line(error)}") from error

    def _conformed(self, given: dict[str, Any]) -> Values:
        given = pytree.tree_map_only(torch.Tensor, lambda tensor: to_numpy(tensor).copy(), given)
        specs = [
            self._spec(name, node) if name in self._tensors else InputSpec(name, None, None)
            for name, node in self.nodes.items()
            if name in given or self._is_required(name)
        ]
        return conformed(given, specs)

    def _argument(self, name: str, feed: Values, sizes: Mapping[str, int]) -> Any:
        node = self.nodes[name]
        declared = value_of(node)
        if name in feed:
            if isinstance(declared, (*SYMBOLS, int, float)):
                return np.asarray(feed[name]).item()
            value = pytree.tree_map_only(np.ndarray, to_tensor, feed[name])
            return laid_out_like(declared, value) if isinstance(declared, torch.Tensor) else value
        if isinstance(declared, SYMBOLS):
            return sizes.get(str(declared.node.expr), declared.node.hint)
        if str(node.target).startswith("*"):
            return {} if str(node.target).startswith("**") else ()
        return node.args[0] if node.args else declared


def _tensor(node: Node) -> Any:
    """What is recorded about the tensor that a node gives, or None."""
    found = node.meta.get("tensor_meta") if value_of(node) is None else value_of(node)
    return found if isinstance(found, torch.Tensor | TensorMetadata) else None


def _is_dynamic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _outward(start: int) -> Iterator[int]:
    steps = range(1, _SIZES_TRIED)
    return itertools.chain([start], *((start + step, start - step) for step in steps))


def _leaves(structure: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    """The values for the placeholders. An argument that was exported by name may be given by position."""
    if structure.type is not tuple or [each.type for each in subtrees(structure)] != [tuple, dict]:
        return list(structure.flatten_up_to(args))
    positional, named = subtrees(structure)
    count = positional.num_children
    if len(args) + len(kwargs) != count + named.num_children:
        raise ValueError(f"it takes {count + named.num_children} arguments, not {len(args) + len(kwargs)}")
    return list(structure.flatten_up_to((args[:count], dict(zip(named.context, args[count:])) | dict(kwargs))))
