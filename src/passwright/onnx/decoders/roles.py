"""Telling the state of a model, and what each input is to a decoder, from its graph."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.analysis.facts import Facts
from passwright.onnx.analysis.flows import downstream, inputs_behind
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.inputs import input_specs, is_added_before_softmax
from passwright.onnx.decoders.carrying import Continued, continued_inputs, feeding
from passwright.onnx.decoders.opening import Merged, open_up
from passwright.onnx.editing.interface import named
from passwright.onnx.graph.walk import is_standard
from passwright.onnx.rewriting.conditions import inputs
from passwright.verification.executable import Values
from passwright.verification.harness import InputSpec
from passwright.verification.inputs.generated import is_mask
from passwright.verification.sequences.state import Carried, Decoder, Port, State

_MOST_TOKEN_TYPES = 8


class Roles(NamedTuple):
    state: State
    caches: list[Continued]
    """In the order in which the graph extends them."""
    is_masked: bool = False
    """Whether the mask closes entries of the cache. If not, the model takes no padding."""
    biases: tuple[str, ...] = ()
    """The inputs, other than the mask, that add a number to the score of each entry."""


def port_of(value: ir.Value) -> Port:
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        raise InputError(f"the input '{value.name}' declares no rank or dtype, so a sequence can't fill it")
    dims = tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape)
    return Port(str(value.name), value.type.dtype.numpy(), dims)


def roles_in(model: ir.Model, sample: Values | None = None) -> Roles:
    """Open up a private model, and find its state. A sample helps to tell positions from other numbers."""
    opened, graph = open_up(model), model.graph
    order = {node: at for at, node in enumerate(graph)}
    continued = list(continued_inputs(facts := facts_about(model)))
    caches = sorted((each for each in continued if each.axis is not None), key=lambda each: order.get(each.join, 0))
    for cache in caches:
        _declare_like_entries(cache, facts)
    carried = [Carried(port_of(each.input), str(each.output.name), each.axis) for each in continued]
    if opened.merged is not None:
        carried += _kept(opened.merged, [each.input for each in continued], facts)
    after_cache = downstream([cache.input for cache in caches[:1]], graph)
    softmax = next((node for node in graph if is_standard(node, "Softmax") and node.inputs[0] in after_cache), None)
    if softmax is None or caches[0].join not in order:
        return Roles(State(tuple(carried)), caches)

    own = {each.input.name for each in carried}
    specs = {spec.name: spec for spec in input_specs(facts) if spec.name not in own and spec.dims is not None}
    values = {str(value.name): value for value in graph.inputs}

    def specs_of(found: Sequence[ir.Value]) -> list[InputSpec]:
        return [specs[value.name] for value in found if value.name in specs]

    length = caches[0].input.name, caches[0].axis
    past = sample[length[0]].shape[length[1]] if sample and length[0] in sample else 0
    attending = specs_of(inputs_behind(inputs(softmax), graph))
    sorter = _Sorter(specs_of(feeding(caches[0], graph)), attending + specs_of(opened.dropped), sample or {}, past)
    if (tokens := sorter.tokens) is None:
        return Roles(State(tuple(carried)), caches)
    rows = facts.dims(values[tokens.name])[1]
    outputs = (value for value in graph.outputs if value.name not in {each.output for each in carried})
    decoder = Decoder(
        tuple(port_of(values[spec.name]) for spec in (tokens, *sorter.beside_tokens())),
        None if sorter.mask is None else port_of(values[sorter.mask.name]),
        tuple(port_of(values[spec.name]) for spec in sorter.positions()),
        None if opened.merged is None else port_of(opened.merged.switch),
        opened.merged is None or opened.merged.switch_for_cache,
        tokens.bound,
        frozenset(str(value.name) for value in outputs if (facts[value].dims or ())[1:2] == (rows,)),
    )
    is_masked = sorter.mask in attending and sorter.mask not in specs_of(opened.counted)
    over_keys = (spec.name for spec in attending if spec.dims and isinstance(spec.dims[-1], str))
    filled = {port.name for port in (*decoder.tokens, *decoder.own_ports)}
    biases = tuple(name for name in over_keys if name not in filled and is_added_before_softmax(values[name]))
    return Roles(State(tuple(carried), decoder), caches, is_masked, biases)


def with_named_pairs(state: State, pairs: Mapping[str, str], graph: ir.Graph) -> State:
    """The state with the pairs that the user names, as `{output: input}`. They outrank those that were found."""
    outputs, fed = named(pairs, graph.outputs, "output"), named(list(pairs.values()), graph.inputs, "input")
    if len(fed) < len(outputs):
        raise InputError("two outputs can't be fed back as one input")
    found = {(each.output, each.input.name) for each in state.carried}
    added = []
    for output, value in zip(outputs, fed):
        port, dims = port_of(value), output.shape or value.shape or ()
        differs = any(isinstance(a, int) and b is not None and a != b for a, b in zip(dims, port.dims))
        if (output.name, port.name) in found:
            continue
        if differs or len(dims) != len(port.dims) or output.dtype not in (None, value.dtype):
            described = (f"'{each.name}' is {each.dtype} {each.shape}" for each in (output, value))
            raise InputError(f"the output can't be fed back: {', and '.join(described)}")
        added.append(Carried(port, str(output.name)))
    names = {name for each in added for name in (each.output, each.input.name)}
    others = (each for each in state.carried if names.isdisjoint((each.output, each.input.name)))
    return dataclasses.replace(state, carried=(*others, *added))


class _Sorter:
    """Sorts the inputs that reach the first attention. Names only break ties."""

    def __init__(self, feeding: list[InputSpec], attending: list[InputSpec], sample: Values, past: int) -> None:
        """The `feeding` ones make the cache's new entries. The sample's cache has `past` entries."""
        self._feeding, self._sample, self._past = feeding, sample, past
        self._all = list({spec.name: spec for spec in (*feeding, *attending)}.values())
        rows = [spec for spec in self._all if len(spec.dims or ()) == 2 and spec.bound is None]
        self.mask = next(filter(is_mask, rows), None) or next((spec for spec in rows if spec not in feeding), None)
        self.tokens = min(
            (spec for spec in feeding if spec is not self.mask and len(spec.dims or ()) >= 2),
            key=lambda spec: (_is_integer(spec) and spec.bound is None, self._counts(spec), "pos" in spec.name.lower()),
            default=None,
        )

    def positions(self) -> list[InputSpec]:
        others = (spec for spec in self._all if spec not in (self.tokens, self.mask) and len(spec.dims or ()) <= 2)
        numbers = (spec for spec in others if _is_integer(spec) and not _picks_from_few(spec))
        return [spec for spec in numbers if spec.name not in self._sample or self._counts(spec)]

    def beside_tokens(self) -> list[InputSpec]:
        """The other inputs that have a row for each token, such as its type."""
        assert self.tokens is not None and self.tokens.dims is not None
        others = (spec for spec in self._feeding if spec not in (self.tokens, self.mask, *self.positions()))
        rows = self.tokens.dims[1]
        return [spec for spec in others if len(dims := spec.dims or ()) >= 2 and type(dims[1]) is type(rows) is str]

    def _counts(self, spec: InputSpec) -> bool:
        """Whether its first row in the sample ends at the position of the last token."""
        if not _is_integer(spec) or not np.size(array := self._sample.get(spec.name, ())):
            return False
        row = np.atleast_2d(array)[0]
        mask = None if self.mask is None else self._sample.get(self.mask.name)
        return row[-1] + 1 in (self._past + len(row), None if mask is None else np.count_nonzero(mask[0]))


def _is_integer(spec: InputSpec) -> bool:
    return spec.dtype is not None and spec.dtype.kind in "iu"


def _picks_from_few(spec: InputSpec) -> bool:
    """Whether it indexes a table that is known to be short. Where an If picks the table, its bound is a guess."""
    return spec.limits is not None and (spec.bound or np.inf) <= _MOST_TOKEN_TYPES


def _declare_like_entries(cache: Continued, facts: Facts) -> None:
    """Fix a cache's head size from its new entries, where the exporter left that dynamic."""
    past, entries = inputs(cache.join)[:2]
    own, told = facts.dims(cache.input), dict(zip(facts[past].dims or (), facts[entries].dims or ()))
    assert cache.input.shape is not None
    dims = [
        told[dim] if axis != cache.axis and isinstance(told.get(dim), int) else declared
        for axis, (dim, declared) in enumerate(zip(own, cache.input.shape))
    ]
    cache.input.shape = ir.Shape(dims)  # type: ignore[arg-type]


def _kept(merged: Merged, continued: Sequence[ir.Value], facts: Facts) -> list[Carried]:
    """Pair the outputs of a merged model's first call with their inputs, in order: no node ties them."""
    fed = [value for value in merged.read_later if value not in continued and facts.dtype(value).is_floating_point()]
    if len(fed) != len(merged.kept):
        return []
    return [Carried(port_of(value), output, is_kept=True) for value, output in zip(fed, merged.kept)]
