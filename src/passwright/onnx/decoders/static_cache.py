"""The edit that gives a decoder a cache of fixed size, in which the entries in use are the last ones."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.analysis.facts import Facts, is_static, static
from passwright.onnx.analysis.flows import downstream, reads_only_sizes, upstream
from passwright.onnx.analysis.inference import facts_about
from passwright.onnx.analysis.inputs import with_copies
from passwright.onnx.decoders.from_sizes import FactsAt, LengthFollowers
from passwright.onnx.decoders.fused_attention import closing, obstacle_to_opening
from passwright.onnx.decoders.key_positions import key_tables, look_up_keys
from passwright.onnx.decoders.metadata import state_of, write_state
from passwright.onnx.decoders.opening import is_idle
from passwright.onnx.decoders.positions import look_up, position_tables
from passwright.onnx.decoders.roles import Roles, port_of, roles_in, with_named_pairs
from passwright.onnx.editing.interface import STATE
from passwright.onnx.graph.copying import copy_model
from passwright.onnx.graph.operators import attribute
from passwright.onnx.graph.validity import put_in_order
from passwright.onnx.graph.walk import defined, is_standard, label, nested_graphs, op_name, redirect_uses, use_count
from passwright.onnx.rewriting.conditions import inputs, made_by
from passwright.onnx.rewriting.editor import Editor
from passwright.onnx.rules.annotation import annotate
from passwright.onnx.rules.cleanup import DeadCode
from passwright.verification.edits import Comparison, Edit, EditTrial
from passwright.verification.executable import Values
from passwright.verification.sequences.comparing import stepwise_comparisons
from passwright.verification.sequences.scripts import Script
from passwright.verification.sequences.state import Decoder, State, positions_for

_PICK_ENTRIES = ("Gather", "Slice", "Split")
_WRITE_IN_PLACE = ("ScatterElements", "ScatterND", "TensorScatter")
_KEYS_FOLLOW_POSITIONS = "passwright.keys_follow_positions"
"""The key, in `Model.meta`, of whether a mask or a bias that counted the cache's entries now reads the positions."""


def decoder_roles(model: ir.Model, sample: Values | None, pairs: Mapping[str, str]) -> Roles:
    """Open up a private model, and refuse it unless it is a decoder with a growing cache."""
    if STATE in model.metadata_props:
        raise InputError("the model has a static cache already; give the one that it was made from")
    roles = roles_in(model, sample)
    for node in model.graph:  # the other layers may well have opened
        if op_name(node) == "com.microsoft:GroupQueryAttention" and (obstacle := obstacle_to_opening(node)):
            raise InputError(f"the cache can't be static, as the {op_name(node)} '{label(node)}' {obstacle}")
    if roles.biases:
        raise InputError(
            f"the input '{roles.biases[0]}' is added to the scores of the cache's entries, and a sequence can't fill "
            "it; export the model so that it computes this bias from a mask of batch by tokens"
        )
    if roles.state.decoder is not None:
        return roles._replace(state=with_named_pairs(roles.state, pairs, model.graph))
    if roles.caches:
        join = roles.caches[0].join
        reader = next((node for node in join.outputs[0].consumers() if not reads_only_sizes(node)), join)
        raise InputError(_cannot_hide(reader))
    _refuse_cache_written_in_place(model.graph)
    if fused := next((node for node in model.graph.all_nodes() if "Attention" in node.op_type), None):
        raise InputError(f"the {op_name(fused)} '{label(fused)}' has no cache, or one in a form that can't be static")
    raise InputError(
        "the model has no cache: no input is concatenated along a dynamic axis and then returned. "
        "Export it with its past keys and values as inputs and outputs"
    )


def _refuse_cache_written_in_place(graph: ir.Graph) -> None:
    for cache in graph.inputs:
        for node, position in (use for value in with_copies(cache) for use in value.uses()):
            if position > 0 or not is_standard(node, *_WRITE_IN_PLACE):
                continue
            if output := next((value for value in with_copies(node.outputs[0]) if value in graph.outputs), None):
                raise InputError(
                    f"the {node.op_type} '{label(node)}' writes into '{cache.name}', so the cache does not grow and "
                    "needs no --static-cache; fix its size with --dim or --fix-shape, and name each cache as in "
                    f"--state {output.name}={cache.name}"
                )


def _cannot_hide(node: ir.Node) -> str:
    return f"the {op_name(node)} '{label(node)}' reads the whole cache with no Softmax, so no mask hides unused entries"


@dataclass(frozen=True)
class StaticCache(Edit):
    """Fix the cache, so that a call takes `width` tokens and `capacity - width` entries, and gives the new entries."""

    capacity: int
    width: int
    sample: Values = field(repr=False)
    """A feed of the original, which gives all other sizes."""
    script: Script = field(repr=False)
    """The sequence that it is checked on."""
    pairs: Mapping[str, str] = field(default_factory=dict)
    """Other state, as `{output: input}`."""
    computes_kept: bool = False
    """Whether it computes what a merged model keeps from its first call. If not, that is an input."""
    pair: str | None = None

    def run(self, model: ir.Model) -> bool:
        roles, graph = decoder_roles(model, self.sample, self.pairs), model.graph
        state, decoder = roles.state, roles.state.decoder
        assert decoder is not None
        if decoder.width not in (None, self.width):
            name = decoder.tokens[0].name
            raise InputError(f"'{name}' is fixed at {decoder.width} tokens, so the model can't take {self.width}")
        self._settle_outputs(model, state)
        facts_at = functools.cache(functools.partial(self._facts_at, model, state))
        softmaxes = _attention_in(roles, facts_at, self.width)
        batch = len(self.sample[decoder.tokens[0].name])
        followers = LengthFollowers(facts_at, decoder, batch)
        tables = position_tables(followers, self.capacity, self.width)
        over_keys = key_tables(followers, self.capacity, self.width)
        per_token = _per_token_outputs(state, facts_at, self.width)

        self._facts_at(model, state, self.capacity - self.width, self.width)
        editor, values = Editor(model), {value.name: value for value in graph.inputs}
        own = next((port for port in decoder.positions if len(port.dims) == 2), None)
        for port in decoder.positions:  # what is left of them after the lookups counts slots
            slots = positions_for(port, np.ones((batch, self.capacity), bool), self.width)
            redirect_uses(values[port.name], editor.store(editor.op.constant(slots), f"{port.name}_slots"))
        positions = values[own.name] if own else _new_input("position_ids", editor)
        mask = values[decoder.mask.name] if decoder.mask else _new_input("attention_mask", editor)
        positions.shape, mask.shape = ir.Shape([batch, self.width]), ir.Shape([batch, self.capacity])
        look_up(tables, positions, (batch, self.width), editor)
        look_up_keys(over_keys, positions, mask, (batch, self.width), editor)
        model.meta[_KEYS_FOLLOW_POSITIONS] = bool(over_keys)
        if not roles.is_masked:
            for node in softmaxes:
                self._mask(node, mask, batch, editor)
        for cache in roles.caches:
            newest = editor.insert(None, "Slice", cache.output, starts=[-self.width], ends=[2**62], axes=[cache.axis])
            editor.set_output(cache.output, newest)
        DeadCode().run(model)
        needed = {positions, mask, *(values[port.name] for port in decoder.tokens)}
        graph.inputs[:] = [value for value in graph.inputs if use_count(value) or value in needed]
        _annotate_again(model)

        carried = tuple(each._replace(input=port_of(values[each.input.name])) for each in state.carried)
        fixed = Decoder(decoder.tokens, port_of(mask), (port_of(positions),), None, True, decoder.vocabulary, per_token)
        write_state(model, State(carried, fixed, self.pair))
        return True

    def comparisons(self, trial: EditTrial) -> Iterator[Comparison]:
        roles = decoder_roles(copy_model(trial.before.model), self.sample, self.pairs)
        after = state_of(trial.after.model, {})
        assert after is not None
        assert roles.state.decoder is not None
        has_own_positions = any(len(port.dims) == 2 for port in roles.state.decoder.positions)
        counts_padding = not has_own_positions or trial.after.model.meta[_KEYS_FOLLOW_POSITIONS]
        original, fixed = (roles.state, trial.run_before), (after, trial.run_after)
        for expected, actual in stepwise_comparisons(
            self.script, original, fixed, takes_padding=roles.is_masked, counts_padding=counts_padding
        ):
            yield Comparison(expected, actual)

    def _settle_outputs(self, model: ir.Model, state: State) -> None:
        """Drop the outputs that only pass an input on. What a merged model keeps is either computed or fed."""
        graph = model.graph
        inputs, outputs = ({value.name: value for value in side} for side in (graph.inputs, graph.outputs))
        kept = {outputs[each.output]: inputs[each.input.name] for each in state.carried if each.is_kept}
        if self.computes_kept:
            for output, fed in kept.items():
                redirect_uses(fed, output)
        graph.outputs[:] = [v for v in graph.outputs if not is_idle(v) and (self.computes_kept or v not in kept)]
        DeadCode().run(model)
        put_in_order(model)

    def _facts_at(self, model: ir.Model, state: State, past: int, width: int) -> Facts:
        """Size the inputs for `past` entries and `width` new tokens, and infer. The inputs keep those sizes."""
        decoder, feed = state.decoder, self.script.step(0, width)
        assert decoder is not None
        is_open = np.ones((len(feed[decoder.tokens[0].name]), past + width), bool)
        shapes = {name: list(np.shape(each)) for name, each in (feed | decoder.bookkeeping(is_open, width)).items()}
        for each in state.carried:
            name = each.input.name
            shapes.setdefault(name, list(self.sample.get(name, each.empty(len(is_open))).shape))
            if each.axis is not None:
                shapes[name][each.axis] = past
        for value in model.graph.inputs:
            if value.name in shapes:
                value.shape = ir.Shape(shapes[value.name])
        return facts_about(model)

    def _mask(self, softmax: ir.Node, mask: ir.Value, batch: int, editor: Editor) -> None:
        """Close the unused entries and the later tokens. An export that takes one token at a time closes neither."""
        sinks = made_by(softmax.inputs[0], "Concat")  # they follow the keys, and are always open
        reader = sinks if sinks and attribute(sinks, "axis") == attribute(softmax, "axis") else softmax
        op, scores = editor.op, inputs(reader)[0]
        if not all(isinstance(dim, int) for dim in editor.facts[scores].dims or [None]):
            raise InputError(f"only running tells the shape of the Softmax '{label(softmax)}', so it can't be masked")
        dims = static(editor.facts.dims(scores))
        is_plain = dims[-1] == self.capacity and self.width in (1, dims[-2])
        if not is_plain or attribute(softmax, "axis", -1) not in (-1, len(dims) - 1) or dims[0] % batch:
            raise InputError(f"the Softmax '{label(softmax)}' does not have the batch first and the keys last")
        is_open = op.Cast(mask, to=ir.DataType.BOOL)
        if batch != 1 and dims[0] != batch:  # the heads are a part of the batch
            is_open = op.Gather(is_open, np.arange(dims[0]) * batch // dims[0])
        is_open = op.Reshape(is_open, [-1, *[1] * (len(dims) - 2), self.capacity])
        if self.width > 1:
            is_open = op.And(is_open, np.tri(self.width, self.capacity, self.capacity - self.width, bool))
        masked = op.Add(scores, closing(is_open, op.dtype(scores), op))
        editor.insert_built(reader, softmax.outputs[0].name)
        editor.set_input(reader, 0, masked)


def _attention_in(roles: Roles, facts_at: FactsAt, width: int) -> list[ir.Node]:
    """The Softmax nodes over the entries of the cache. Refuse any other node that mixes those."""
    first, second = facts_at(2, width), facts_at(3, width)
    graph = first.model.graph
    entries = downstream([cache.input for cache in roles.caches], graph)

    def grows(value: ir.Value | None) -> bool:
        if value is None:
            return False
        pairs = zip(first[value].dims or (), second[value].dims or ())
        return any(isinstance(a, int) and a != b for a, b in pairs)

    softmaxes, weights = [], set[ir.Value | None]()
    for node in graph:
        growing = [value for value in node.inputs if value in entries and grows(value)]
        if not growing or reads_only_sizes(node):
            continue
        if is_standard(node, "Softmax"):
            softmaxes.append(node)
        if is_standard(node, "Softmax") or not weights.isdisjoint(growing):
            weights.update(node.outputs)
        elif not any(map(grows, node.outputs)) and op_name(node) not in (*_PICK_ENTRIES, "ReduceMax"):
            raise InputError(_hides_sizes(node, first) or _cannot_hide(node))
    return softmaxes


def _hides_sizes(reader: ir.Node, facts: Facts) -> str | None:
    """Name the first node that leaves the shapes of a cache's reader unknown, if they are."""
    if is_static(reader, facts):
        return None
    behind = upstream(reader.outputs)
    first = next(node for node in facts.model.graph if behind.intersection(node.outputs) and not is_static(node, facts))
    return f"only running tells the shape that the {op_name(first)} '{label(first)}' makes, so the cache can't be fixed"


def _per_token_outputs(state: State, facts_at: FactsAt, width: int) -> frozenset[str]:
    """Find the outputs whose second axis has a row for each token."""
    one, all_ = facts_at(2, 1), facts_at(2, width)
    outputs = (value for value in one.model.graph.outputs if value.name not in state.outputs)
    rows = {str(v.name): [(facts[v].dims or ())[1:2] for facts in (one, all_)] for v in outputs}
    return frozenset(name for name, found in rows.items() if found == [(1,), (width,)])


def _new_input(name: str, editor: Editor) -> ir.Value:
    if any(value.name == name for value in (*editor.graph.inputs, *editor.graph.outputs)):
        raise InputError(f"the model has a '{name}' that is not the cache's; give it another name with --rename")
    for value in (value for graph in nested_graphs(editor.graph) for value in defined(graph) if value.name == name):
        value.name = editor.new_name(name)
    editor.graph.inputs.append(value := ir.Value(name=name, type=ir.TensorType(ir.DataType.INT64)))
    return value


def _annotate_again(model: ir.Model) -> None:
    """Replace the annotations, which name sizes that are gone."""
    facts = facts_about(model)
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        if value.is_graph_output() or value.producer().domain:  # type: ignore[union-attr]
            annotate(value, facts[value], {})
        else:
            value.shape = None
