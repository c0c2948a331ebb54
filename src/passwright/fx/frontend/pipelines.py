"""The built-in passes for PyTorch programs."""

from collections.abc import Iterator

from passwright.fx.lowering import approximations, contractions, decompositions, equivalents, search, shapes
from passwright.fx.rules import cleanup, constant_folding, no_ops
from passwright.passes.catalog import members
from passwright.passes.pipeline import Pipeline


def default() -> Pipeline:
    """Merging comes before constant_folding, which would otherwise make one constant for each copy of a call."""
    tidying = [cleanup.DeadCode(), *(rule for _, rule in members(no_ops)), cleanup.ShareSubexpression()]
    folding = [constant_folding.FoldConstants(), constant_folding.fold_batch_norm]
    return Pipeline([*tidying, *folding], name="default")


def builtins() -> Iterator[tuple[str, object]]:
    yield "default", default()
    lowerings = (shapes, equivalents, contractions, decompositions, approximations)
    for module in (cleanup, no_ops, constant_folding, search, *lowerings):
        yield from members(module)
