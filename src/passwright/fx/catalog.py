"""The built-in passes for PyTorch programs."""

from collections.abc import Iterator

from passwright.fx import approximations, decompositions, equivalents, folding, lowering, no_ops, redundancy
from passwright.passes.catalog import members
from passwright.passes.pipeline import Pipeline


def default() -> Pipeline:
    """Merging comes before folding, which would otherwise make one constant for each copy of a call."""
    return Pipeline(
        [
            redundancy.DeadCode(),
            *(rule for _, rule in members(no_ops)),
            redundancy.ShareSubexpression(),
            folding.FoldConstants(),
            folding.fold_batch_norm,
        ],
        name="default",
    )


def builtins() -> Iterator[tuple[str, object]]:
    yield "default", default()
    for module in (redundancy, no_ops, folding, lowering, equivalents, decompositions, approximations):
        yield from members(module)
