"""What a search decides about a model. A recipe file stores just this."""

from typing import Any, Literal, Self

import msgspec

IN_FLOATS = "float32"
"""The name of the format of a layer that is not quantised."""


class Form(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Nodes of one op type, which a lowering writes in another way."""

    op: str
    lowering: str
    nodes: frozenset[str]


class Choices(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The decisions from which a model is built again, whatever its statistics and its device's traits."""

    start: Literal["optimised", "as given", "floats"] = "optimised"
    """Whether it begins after the exact passes, or at the user's own model, or ends after the exact passes."""
    route: str = ""
    """Where a chip has both floats and integers, the name of the format that won, or "auto" for its own floats."""
    repairs: bool = True
    """Whether the formats' repairs are made."""
    left_out: frozenset[str] = frozenset()
    """The names of the rules and passes that do this model harm. They are left out of the exact passes too."""
    forms: tuple[Form, ...] = ()
    """Each refers to the nodes that those before it leave."""
    quicker: tuple[str, ...] = ()
    """The names of the exact forms that the compiler found quicker."""
    with_more_digits: frozenset[str] = frozenset()
    """The names of the layers whose weights are the sum of two narrow floats, and whose results are centred."""
    in_float32: frozenset[str] = frozenset()
    """The names of the nodes that stay in float32 for their error."""
    activation_bits: Literal[8, 16] | None = None
    """Those of all nodes, if they are not the format's own."""
    factor_bits: Literal[8] | None = None
    """Those of the second of two activations that are multiplied, as in attention, if they are fewer."""
    layers: dict[str, str] = {}
    """By the name of its first node, the name of each layer's format."""

    def but(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)
