"""The phases that bring the samples and the model to the same fixed sizes."""

import dataclasses
import heapq
from collections.abc import Mapping, Sequence

import msgspec

from passwright.api.build import Build
from passwright.api.options import Options
from passwright.api.phases.editing import edit_named, edited
from passwright.base.child_process import Failure
from passwright.base.errors import InputError
from passwright.base.progress import in_phase
from passwright.base.wording import counted, listed
from passwright.verification.executable import Values
from passwright.verification.harness import Harness, InputSpec
from passwright.verification.inputs.feeds import Feeds
from passwright.verification.inputs.generated import is_mask
from passwright.verification.inputs.padding import Padding, harmless_padding
from passwright.verification.verifier import tolerance_for

Shapes = Mapping[str, Sequence[int]]
_PADDINGS_CHECKED = 3


@in_phase("fixing shapes")
def fit_samples(build: Build, options: Options, shapes: Shapes | None = None) -> Build:
    """Bring the samples to the sizes that the graph is about to get: by the options, or as in these `shapes`.

    They are padded or cut if the model has a mask. Else each graph of several keeps those of its own sizes.
    """
    (dims,), shapes = options.sizes(), {**(options.fix_shapes or {}), **(shapes or {})}
    is_fixed = dims or shapes or _follows_samples(build, options)
    if not is_fixed or build.frontend.name != "onnx" or build.feeds.origin == "generated" or options.static_cache:
        return build
    harness, new_names = build.frontend.harness(build.model, build.file), options.rename or {}
    old_names = {new: old for old, new in new_names.items()}
    specs = [dataclasses.replace(spec, name=new_names.get(spec.name, spec.name)) for spec in harness.inputs]
    try:
        feeds = build.feeds.conformed(specs).mapped(lambda feed: _renamed(feed, old_names))
    except InputError:
        return build  # they are for the inputs that a later edit makes
    if (mask := _mask_of(harness.inputs, feeds)) is not None:
        along = [spec for spec in harness.inputs if _goes_along(spec, mask, feeds)]
        stated = [dims.get(str(spec.dims[1])) for spec in along if spec.dims]
        stated += [shape[1] for name, shape in shapes.items() if old_names.get(name, name) == mask]
        longest = max(feed[mask].shape[1] for feed in feeds.items) if _follows_samples(build, options) else None
        if length := next(filter(None, stated), longest):
            build, feeds = _padded(build, options, harness, feeds, along, mask, length)
            if not any(stated):
                build = build.noting(f"the model takes a length of {length} at most; {_for_longer(along)}")
    if build.graph.sizes and build.padding is None:
        feeds = _of_own_size(feeds, harness.inputs, dims, list(build.graph.sizes.values()))
    if (padding := build.padding) is not None:
        fills, outputs = _renamed(padding.fills, new_names), _renamed(padding.outputs, new_names)
        padding = msgspec.structs.replace(
            padding, mask=new_names.get(padding.mask, padding.mask), fills=fills, outputs=outputs
        )
    return dataclasses.replace(build, feeds=feeds.mapped(lambda feed: _renamed(feed, new_names)), padding=padding)


def _follows_samples(build: Build, options: Options) -> bool:
    devices = build.target.backends
    return bool(devices) and devices[0].needs_static_shapes and not options.dynamic_shapes


def _mask_of(specs: Sequence[InputSpec], feeds: Feeds) -> str | None:
    """The input that says which positions of a dynamic length are in use."""
    masks = [spec.name for spec in specs if is_mask(spec) and not spec.is_additive_mask and _has_length(spec)]
    masks = [name for name in masks if all(name in feed and feed[name].ndim == 2 for feed in feeds.items)]
    return masks[0] if len(masks) == 1 else None


def _has_length(spec: InputSpec) -> bool:
    return spec.dims is not None and len(spec.dims) > 1 and isinstance(spec.dims[1], str)


def _goes_along(spec: InputSpec, mask: str, feeds: Feeds) -> bool:
    shapes = ((feed[spec.name].shape[:2] if spec.name in feed else None, feed[mask].shape) for feed in feeds.items)
    return _has_length(spec) and all(own == other for own, other in shapes)


def _padded(
    build: Build, options: Options, harness: Harness, feeds: Feeds, along: Sequence[InputSpec], mask: str, length: int
) -> tuple[Build, Feeds]:
    lengths = [feed[mask].shape[1] for feed in feeds.items]
    shortest = heapq.nsmallest(_PADDINGS_CHECKED, feeds.items, key=lambda feed: feed[mask].shape[1])
    try:
        with harness.load() as run:
            padding = harmless_padding(mask, along, shortest, run, tolerance_for(harness, options.tolerance))
    except (Failure, ValueError) as failure:
        padding = f"the model fails: {failure}"
    if not isinstance(padding, Padding):
        if set(lengths) == {length} or (build.graph.sizes and length in lengths):
            return build, feeds
        raise InputError(
            f"the samples can't be padded to a length of {length}, as then {padding}; give them that length"
        )
    notes, shorter, longer = [], sum(each < length for each in lengths), sum(each > length for each in lengths)
    if shorter:
        notes.append(f"padded {counted(shorter, 'sample')} to a length of {length}, which changes no result")
    if longer:
        notes.append(f"cut {counted(longer, 'sample')} to a length of {length}; {_for_longer(along)}")
    build = dataclasses.replace(build, padding=padding).noting(*notes)
    return build, feeds.mapped(lambda feed: padding.fitted(feed, length))


def _for_longer(along: Sequence[InputSpec]) -> str:
    dim = next(spec.dims[1] for spec in along if spec.dims)
    return f"for longer inputs, build with --dim {dim}=LENGTH"


def _of_own_size(
    feeds: Feeds, specs: Sequence[InputSpec], own: Mapping[str, int], everyones: Sequence[Mapping[str, int]]
) -> Feeds:
    def has_sizes(feed: Values, sizes: Mapping[str, int]) -> bool:
        pairs = (pair for spec in specs if spec.name in feed for pair in zip(spec.dims or (), feed[spec.name].shape))
        return all(sizes.get(str(dim), size) == size for dim, size in pairs)

    def unless_for_another(feed: Values) -> Values | None:
        return feed if has_sizes(feed, own) or not any(has_sizes(feed, each) for each in everyones) else None

    kept = feeds.mapped(unless_for_another)
    if next(iter(kept.items), None) is None:
        sizes = ", ".join(f"{dim}={size}" for dim, size in own.items())
        raise InputError(f"no sample has {sizes}, and the model has no mask to pad by; give samples of each size")
    return kept


def _renamed(values: Values, names: Mapping[str, str]) -> Values:
    return {names.get(name, name): value for name, value in values.items()}


@in_phase("fixing shapes")
def fix_sample_shapes(build: Build, options: Options) -> Build:
    """For a device that needs fixed shapes, give the inputs those of the samples."""
    if not _follows_samples(build, options) or build.frontend.name != "onnx" or build.feeds.origin == "generated":
        return build
    harness, device = build.frontend.harness(build.model), build.target.backends[0].name
    dynamic = [spec for spec in harness.inputs if not spec.is_static]
    seen: dict[str, set[tuple[int, ...]]] = {spec.name: set() for spec in dynamic if spec.dtype is not None}
    if not seen:
        return build
    for feed in build.feeds.for_model(harness):
        for name in seen.keys() & feed.keys():
            seen[name].add(feed[name].shape)
    for name in [name for name, shapes in seen.items() if len(shapes) > 1]:
        first, second, *_ = map(list, sorted(seen[name]))
        raise InputError(
            f"{device} needs fixed shapes, and the samples give '{name}' both {first} and {second}; "
            "pad them to one shape, or list the sizes with --dim"
        )
    if not (fixed := {name: shapes.pop() for name, shapes in seen.items() if shapes}):
        return build
    shapes = listed([f"{name} to {list(shape)}" for name, shape in fixed.items()], 8)
    build = edited(build, edit_named(build, "fix_shapes", fixed), options)
    return build.noting(f"{device} needs fixed shapes, so they were fixed as in the samples: {shapes}")
