"""Turning what the user has, a name and raw samples, into the model and the feeds that a job works on."""

import dataclasses
import itertools
from typing import Any, TypeVar

import numpy as np

from passwright.api.options import Graph, OptimizeOptions, Options
from passwright.base.errors import InputError
from passwright.frontend.interface import frontend_of
from passwright.measuring import policy
from passwright.passes.catalog import function_named
from passwright.sources.hub import Source, source_of
from passwright.sources.media import media_in
from passwright.sources.origins import ENCODER, START_TOKEN
from passwright.sources.preparing import by_function, by_processor
from passwright.sources.processors import Processor
from passwright.verification.harness import Harness
from passwright.verification.inputs.feeds import Feeds, read_feeds
from passwright.verification.inputs.padding import Padding
from passwright.verification.sequences.state import Past

_O = TypeVar("_O", bound=Options)
_FEW_CLASSES = 16
"""So few logits are all near 0 for an input in doubt, where an error that is relative to them says nothing."""
_MOST_ENCODED = 16
"""Each becomes a whole sequence of the decoder's, and holds keys and values for all its layers."""


def with_sources(options: _O) -> tuple[_O, Source]:
    """The options with a file for a model's name, and with arrays for text, pictures and sound.

    An exported classifier with few classes gets a budget on its probabilities, unless the user gives one.
    """
    source = source_of(options.model)
    changes: dict[str, Any] = {
        "model": source.graphs[""],
        "inputs": prepared_inputs(options, source),
        "preprocess": None,
    }
    if options.camera and (options.pixel_scale, options.pixel_mean, options.pixel_std) == (None, None, None):
        if source.origin.location is None:
            raise InputError("say what the model expects of a pixel, with --pixel-scale, --pixel-mean and --pixel-std")
        changes |= Processor(source.origin).pixel_settings()
    has_budget = options.max_error is not None or options.metric is not None
    is_inexact = (options.precision or options.default_precision) != "float32"
    if is_inexact and not has_budget and source.is_exported and 0 < len(source.origin.classes()) <= _FEW_CLASSES:
        changes["metric"] = f"probability={policy.DEFAULT_MAX_ERROR}"
    return dataclasses.replace(options, **changes), source


def prepared_inputs(options: Options, source: Source) -> object:
    """Feeds for `inputs` that are text, pictures or sound. Any others stay as they are."""
    function = function_named(options.preprocess) if isinstance(options.preprocess, str) else options.preprocess
    if isinstance(options.inputs, Feeds):
        return options.inputs
    if (items := media_in(options.inputs, takes_any_file=function is not None)) is None:
        if function is not None:
            raise InputError("--preprocess is for files; give those, or a text with a sample on each line, as --inputs")
        return options.inputs
    if function is not None:
        return by_function(items, function)
    return by_processor(
        items, Processor(source.origin), _harness(source.graphs.get(ENCODER, source.graphs[""]), options)
    )


def model_of(model: object, graph: str) -> Any:
    """What the graph of this name is built from."""
    graphs = source_of(model).graphs
    return graphs.get(graph, graphs[""])


def for_part(options: _O, source: Source, graph: str) -> _O:
    """The options for one graph of an encoder-decoder. Those for any other model stay as they are."""
    if ENCODER not in source.graphs:
        return options
    return dataclasses.replace(options, **_own_options(options, source)[graph == ENCODER])


def graphs_of(options: OptimizeOptions, source: Source) -> list[Graph]:
    """The graphs that the options ask for. An encoder-decoder's encoder comes before those of its decoder."""
    graphs = options.graphs()
    if ENCODER not in source.graphs:
        return graphs
    if len(options.sizes()) > 1 or options.recipe or options.save_recipe:
        raise InputError("an encoder-decoder is two models, so it takes no recipe, and one size for each dimension")
    of_decoder, of_encoder = _own_options(options, source)
    main = Graph("", options.output, is_apart=True)
    encoder = options.beside(main, ENCODER)._replace(own_options=of_encoder | {"prefill": None})
    return [encoder, *(graph._replace(own_options=of_decoder, is_alone=False) for graph in graphs)]


def _own_options(options: Options, source: Source) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the decoder and of the encoder. Each gets the edits that name its own inputs."""
    decoder, encoder = _harness(source.graphs[""], options), _harness(source.graphs[ENCODER], options)
    (dims,), own = options.sizes(), list[dict[str, Any]]()
    for harness, other in (decoder, encoder), (encoder, decoder):
        foreign = _names_in(other) - _names_in(harness)
        own.append({"dims": {name: size for name, size in dims.items() if name not in foreign}})
        own[-1]["ranges"] = {name: each for name, each in (options.ranges or {}).items() if name not in foreign}
    own[0] |= dict.fromkeys(("camera", "pixel_scale", "pixel_mean", "pixel_std", "pixel_order"))
    own[1] |= {"model": source.graphs[ENCODER], "static_cache": None, "state": None}
    if options.inputs is not None:
        feeds = _of_one_length(read_feeds(options.inputs, encoder).conformed(encoder.inputs), dims.get("source"))
        own[0]["inputs"], own[1]["inputs"] = _prompts(feeds, encoder, decoder), feeds
    return own[0], own[1]


def _names_in(harness: Harness) -> set[object]:
    return {name for spec in harness.inputs for name in (spec.name, *(spec.dims or ()))}


def _of_one_length(feeds: Feeds, length: int | None) -> Feeds:
    """Pad the encoder's texts, as the decoder takes its results whole."""
    if not all("input_ids" in feed for feed in feeds.items):
        return feeds
    padding = Padding("attention_mask", {"input_ids": 0, "attention_mask": 0})
    longest = length or max(map(padding.length, feeds.items))
    return feeds.mapped(lambda feed: padding.fitted(feed, longest))


def _prompts(feeds: Feeds, encoder: Harness, decoder: Harness) -> Feeds:
    """The decoder's first call for each of the encoder's samples."""
    start, state, prompts = int(encoder.model.metadata_props[START_TOKEN]), decoder.state({}), []
    if state is None or state.decoder is None:
        raise InputError("the decoder's cache is not seen in its graph, so no samples can be made for it")
    with encoder.load() as run:
        for feed in itertools.islice(feeds.items, _MOST_ENCODED):
            lasting = run(feed) | ({"encoder_attention_mask": feed["attention_mask"]} if "input_ids" in feed else {})
            tokens = np.full((len(lasting["cross.0.key"]), 1), start)
            prompts.append(state.feed(Past(), lasting | {"input_ids": tokens}))
    return Feeds(prompts, "given")


def _harness(model: Any, options: Options) -> Harness:
    frontend = frontend_of(model)
    return frontend.harness(frontend.open(model, private=False, trust=options.trust))
