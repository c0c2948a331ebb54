"""A model as support rules and the planner see it."""

from __future__ import annotations

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

NOMINAL_SIZE = 16
"""What a dynamic dimension of unknown size counts as, wherever bytes or work are estimated."""

OUTSIDE = -1
"""Stands for the caller: the producer of the graph's inputs and the consumer of its outputs."""


class Operand(NamedTuple):
    """An input or an output of a node."""

    dtype: str | None
    """NumPy's name for it, such as "float32"; None if unknown."""
    shape: tuple[int | None, ...] | None
    """None if even the rank is unknown. A dynamic dimension is None."""
    constant: bool = False


class Op(ABC):
    """One node, as a support rule sees it, whatever the IR."""

    __slots__ = ()

    node: Any
    """The IR's own node."""
    name: str
    type: str
    """Such as "Conv", "com.microsoft:Gelu" or "aten.add.Tensor"."""

    @property
    @abstractmethod
    def aliases(self) -> tuple[str, ...]:
        """The lower-case names by which a table may list it, the most exact first."""

    @property
    @abstractmethod
    def inputs(self) -> Sequence[Operand | None]:
        """By position; None where an optional input is left out or is no tensor."""

    @property
    @abstractmethod
    def outputs(self) -> Sequence[Operand]: ...

    @property
    @abstractmethod
    def source(self) -> str | None:
        """The dotted path of the module that it came from, where that was recorded."""

    @property
    def domain(self) -> str:
        """Empty for the IR's standard ops."""
        return ""

    @property
    def opset(self) -> int | None:
        return None

    @abstractmethod
    def attribute(self, name: str) -> object:
        """The value of an attribute or a named argument, with its default; None if it has none."""

    def dynamic_dimensions(self) -> Sequence[str]:
        """The names of those dimensions of the model's inputs that its shapes depend on."""
        return ()

    def is_quantised(self) -> bool:
        """Whether DequantizeLinear nodes make all its float inputs, and only QuantizeLinear nodes read its outputs."""
        return False

    def converts_at_edge(self) -> bool:
        """Whether it only brings an input or an output of the model to or from another number format."""
        return False

    def nested_ops(self) -> Iterable[Op]:
        """The ops in its branches and bodies, at any depth. A backend must take them too."""
        return ()

    def called_ops(self) -> Iterable[Op]:
        """The ops of the function that it calls. A backend must take them too, unless it names the function."""
        return ()

    def barred(self) -> str | None:
        """Why no backend can have it, whatever its rules say."""
        return None

    def ask_torch(self, support: Any) -> bool:
        """The answer of one of torch's `OperatorSupportBase` objects."""
        raise TypeError("torch's operator support works on PyTorch programs only")


class Flow(NamedTuple):
    """A computed value, or an input of the graph. Weights and constants don't flow."""

    value: Any
    producer: int
    consumers: list[int]


class GraphView(ABC):
    """The top-level nodes of a model that compute something, numbered in an order in which they can run."""

    ir: str
    model: Any
    ops: list[Op]
    predecessors: list[list[int]]
    """For each node, those that must run before it: for data, and for any other effect."""
    will_be_tried = False
    """Whether each partition will be compiled and checked, which spares asking a runtime about each node."""

    @abstractmethod
    def flows(self) -> list[Flow]: ...

    @abstractmethod
    def nbytes(self, value: Any) -> int:
        """An estimate of the size of a flow's value."""

    @abstractmethod
    def work(self, index: int) -> int:
        """An estimate of a node's arithmetic operations."""

    def nodes(self, index: int) -> Sequence[Any]:
        """The IR's nodes behind one number: the op, and any that only unpack its result."""
        return (self.ops[index].node,)

    def bodies(self, index: int) -> Mapping[str, GraphView]:
        """By name, the graphs inside a node in which partitions can be made."""
        return {}

    def cautions(self) -> list[str]:
        """What about the model makes passes and plans worse than the user may expect."""
        return []

    def check_op_names(self, names: Iterable[str], table: str) -> None:  # noqa: B027
        """Raise an `InputError` for a name in a table that is no op of this IR."""

    @functools.cached_property
    def signature(self) -> str:
        """Equal for graphs with the same nodes and edges, across processes."""
        shape = [(op.name, op.type, sorted(before)) for op, before in zip(self.ops, self.predecessors)]
        return hashlib.sha256(repr((self.ir, shape)).encode()).hexdigest()
