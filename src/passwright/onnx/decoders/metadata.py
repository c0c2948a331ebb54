"""The state of a built model, in its metadata. Its graph may no longer show what is fed back."""

import json
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from passwright.base.errors import InputError
from passwright.onnx.decoders.roles import port_of, roles_in, with_named_pairs
from passwright.onnx.editing.interface import STATE
from passwright.onnx.graph.copying import copy_model
from passwright.verification.executable import Values
from passwright.verification.sequences.state import Carried, Decoder, State

_VERSION = 2
"""Version 1 is always for a decoder."""


def state_of(model: ir.Model, pairs: Mapping[str, str], sample: Values | None = None) -> State | None:
    """Find a model's state in its metadata or its graph, and add the user's `pairs`. None if it has none."""
    if STATE in model.metadata_props:
        found = _read(model)
    elif min(len(model.graph.inputs), len(model.graph.outputs)) > 1:
        found = roles_in(copy_model(model), sample).state
    else:
        found = State(())
    state = with_named_pairs(found, pairs, model.graph)
    return state if state.carried else None


def write_state(model: ir.Model, state: State) -> None:
    carried = [[each.input.name, each.output, each.axis, each.is_kept] for each in state.carried]
    document: dict[str, Any] = {"version": _VERSION, "carried": carried}
    if (decoder := state.decoder) is not None:
        assert decoder.mask is not None
        document |= {
            "tokens": [port.name for port in decoder.tokens],
            "mask": decoder.mask.name,
            "positions": [port.name for port in decoder.positions],
            "vocabulary": decoder.vocabulary,
            "per_token": sorted(decoder.per_token),
            "pair": state.pair,
        }
    model.metadata_props[STATE] = json.dumps(document)


def _read(model: ir.Model) -> State:
    """Read the state from the metadata. It is empty if a later edit has removed a part of it."""
    values, outputs = ({value.name: value for value in side} for side in (model.graph.inputs, model.graph.outputs))
    try:
        stored: dict[str, Any] = json.loads(model.metadata_props[STATE])
        if stored["version"] > _VERSION:
            raise InputError(f"the model's state has version {stored['version']}; this passwright reads {_VERSION}")
        carried = []
        for name, output, axis, is_kept in stored["carried"]:
            # What is kept is only an output of the prefill graph, and only an input of the other.
            ends = [value for value in (values.get(name), outputs.get(output)) if value is not None]
            if len(ends) < (1 if is_kept else 2):
                return State(())
            carried.append(Carried(port_of(ends[0])._replace(name=name), output, axis, is_kept))
        if "tokens" not in stored:
            return State(tuple(carried))
        if not values.keys() >= {*stored["tokens"], *stored["positions"], stored["mask"]}:
            return State(())
        decoder = Decoder(
            tuple(port_of(values[name]) for name in stored["tokens"]),
            port_of(values[stored["mask"]]),
            tuple(port_of(values[name]) for name in stored["positions"]),
            vocabulary=stored["vocabulary"],
            per_token=frozenset(stored["per_token"]),
        )
        return State(tuple(carried), decoder, stored["pair"])
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"'{STATE}' in the model's metadata is damaged: {error}") from error
