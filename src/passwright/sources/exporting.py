"""Exporting a model of `transformers` to ONNX with dynamic sizes, and comparing that with eager PyTorch.

Each graph is a module with flat, named inputs and outputs. It is exported on one example, and compared on others.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
import transformers

from passwright.backends.torch_export import exporter_silenced
from passwright.base.errors import InputError
from passwright.base.progress import report_progress
from passwright.onnx.frontend.harness import OnnxHarness
from passwright.onnx.io import reader, writer
from passwright.sources.origins import START_TOKEN, Origin
from passwright.sources.processors import Processor
from passwright.verification.tolerance import Tolerance, differences
from passwright.verification.verdict import MismatchError, Verification

Tensors = dict[str, torch.Tensor]
_EXAMPLES = ((2, 1), (1, 2), (3, 0))
"""The batch and the size of each made-up example. The first is exported on, so none of its sizes may be 1."""
_TOLERANCE = Tolerance(1e-3)
"""Two runtimes round a whole real model differently, by up to about a tenth of this."""


def export(origin: Origin, main: Path, encoder: Path) -> None:
    """Write the model as `main`. An encoder-decoder's decoder goes there, and its encoder to `encoder`."""
    report_progress(f"loading {origin.location}")
    model = _loaded(origin)
    with torch.no_grad(), exporter_silenced():
        if not model.can_generate():
            _write(_plain(model), _examples(origin, model), main, "sequence")
        elif not model.config.is_encoder_decoder:
            if model.main_input_name != "input_ids" or hasattr(model.config, "vision_config"):
                raise InputError(
                    f"{origin.location} generates from more than text, and only its text would be exported"
                )
            _write_decoder(_decoding(model, lambda _: {}), [{}] * len(_EXAMPLES), main)
        else:
            _write_encoder_decoder(model, _examples(origin, model), main, encoder)


def _loaded(origin: Origin) -> Any:
    config = origin.loaded(transformers.AutoConfig)
    kind: Any = next((getattr(transformers, name, None) for name in config.architectures or ()), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        kind = transformers.AutoModel
    # A configuration could name an attention kernel on the hub, which is code.
    model, found = origin.loaded(kind, dtype=torch.float32, attn_implementation="eager", output_loading_info=True)
    used = [name for name in sorted(found["missing_keys"]) if "pooler" not in name and "masked_spec" not in name]
    if used:
        raise InputError(f"{origin.location} has no weights for '{used[0]}', which would be drawn at random")
    model.lacks_pooler = any("pooler" in name for name in found["missing_keys"])
    return model.eval()


def _examples(origin: Origin, model: Any) -> list[Tensors]:
    processor = Processor(origin)
    made_up = (processor.made_up(model.main_input_name, batch, size) for batch, size in _EXAMPLES)
    return [{name: torch.as_tensor(array) for name, array in each.items()} for each in made_up]


class _Graph(torch.nn.Module):
    """A function of named tensors, which uses the model."""

    def __init__(self, model: Any, function: Callable[[Tensors], Tensors]) -> None:
        super().__init__()
        self.model, self.function, self.names = model, function, list[str]()

    def forward(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(self.function(dict(zip(self.names, tensors))).values())


def _plain(model: Any) -> _Graph:
    def function(inputs: Tensors) -> Tensors:
        results = {name: each for name, each in model(**inputs).items() if isinstance(each, torch.Tensor)}
        if model.lacks_pooler:
            results.pop("pooler_output", None)
        # A model with a head gives its inner states too.
        has_head = any("logits" in name for name in results)
        return {name: each for name, each in results.items() if not (has_head and "hidden_state" in name)}

    return _Graph(model, function)


def _flat(cache: Any, stem: str) -> Tensors:
    layers = enumerate(cache.layers)
    return {f"{stem}.{at}.{part}": getattr(layer, f"{part}s") for at, layer in layers for part in ("key", "value")}


def _cache(inputs: Tensors, stem: str) -> Any:
    cache, entries = transformers.DynamicCache(), [each for name, each in inputs.items() if name.startswith(f"{stem}.")]
    for at in range(0, len(entries), 2):
        cache.update(entries[at], entries[at + 1], at // 2)
    return cache


def _decoding(model: Any, from_encoder: Callable[[Tensors], dict[str, Any]]) -> _Graph:
    def function(inputs: Tensors) -> Tensors:
        cache, tokens, mask = _cache(inputs, "past"), inputs["input_ids"], inputs["attention_mask"]
        if encoded := from_encoder(inputs):
            both = transformers.EncoderDecoderCache(cache, _cache(inputs, "cross"))
            given = {"decoder_input_ids": tokens, "decoder_attention_mask": mask, "past_key_values": both, **encoded}
        else:
            given = {"input_ids": tokens, "attention_mask": mask, "past_key_values": cache}
        logits = model(**given, use_cache=True).logits
        if not cache.layers:
            raise InputError("the model keeps another state than keys and values, which can't be exported")
        return {"logits": logits, **_flat(cache, "present")}

    return _Graph(model, function)


def _write_decoder(graph: _Graph, lasting: Sequence[Tensors], path: Path) -> None:
    """`lasting` has the inputs from the encoder, for each example."""
    examples, words = [], graph.model.config.get_text_config(decoder=True).vocab_size

    def step(batch: int, past: int, count: int) -> Tensors:
        tokens = torch.randint(words, (batch, count), generator=torch.Generator().manual_seed(past))
        return {"input_ids": tokens, "attention_mask": torch.ones(batch, past + count, dtype=torch.int64)}

    for (batch, _), (past, count), own in zip(_EXAMPLES, ((5, 7), (11, 1), (0, 4)), lasting):
        made = graph.function(step(batch, 0, past or 1) | own)
        cache = {name.replace("present", "past"): each[:, :, :past].clone() for name, each in list(made.items())[1:]}
        examples.append(step(batch, past, count) | cache | own)
    _write(graph, examples, path, "source")


def _write_encoder_decoder(model: Any, examples: Sequence[Tensors], main: Path, encoder: Path) -> None:
    """The encoder gives the keys and the values that the decoder attends to, so those are computed only once."""
    start = model.generation_config.decoder_start_token_id or model.config.decoder_start_token_id or 0

    def encoded(inputs: Tensors) -> Any:
        first = torch.full((inputs[model.main_input_name].shape[0], 1), start)
        return model(**inputs, decoder_input_ids=first, use_cache=True)

    def from_encoder(inputs: Tensors) -> dict[str, Any]:
        batch, _, length, _ = inputs["cross.0.key"].shape
        # With its keys and values in the cache, the decoder reads only the shape of the encoder's output.
        states = transformers.modeling_outputs.BaseModelOutput(torch.zeros(batch, length, width))
        return {"encoder_outputs": states, "attention_mask": inputs.get("encoder_attention_mask")}

    width = encoded(examples[0]).encoder_last_hidden_state.shape[-1]
    graph = _Graph(model, lambda inputs: _flat(encoded(inputs).past_key_values.cross_attention_cache, "cross"))
    lasting = [graph.function(each) for each in examples]
    for own, inputs in zip(lasting, examples):
        if "input_ids" in inputs:
            own["encoder_attention_mask"] = inputs["attention_mask"]
    _write(graph, examples, encoder, "source", {START_TOKEN: str(start)})
    _write_decoder(_decoding(model, from_encoder), lasting, main)


def _write(graph: _Graph, examples: Sequence[Tensors], path: Path, length: str, metadata: Any = ()) -> None:
    """An axis is dynamic if the examples differ in it. `length` is the name for that of a text or a sound."""
    report_progress("exporting to ONNX")
    graph.names = list(first := examples[0])
    axes = {
        name: dict(_dynamic_axes(name, [each[name].shape for each in examples], length, "past.0.key" in first))
        for name in first
    }
    dynamic = [dict.fromkeys(own, torch.export.Dim.AUTO) for own in axes.values()]
    outputs = list(graph.function(first))
    program = torch.onnx.export(
        graph.eval(),
        ([each.clone() for each in first.values()],),
        input_names=graph.names,
        output_names=outputs,
        dynamic_shapes=(dynamic,),
        verbose=False,
    )
    assert program is not None
    inputs = program.model.graph.inputs
    inputs[:] = [value for value in inputs if value.uses()]  # a tokenizer may give what its model ignores
    _name_dimensions(program.model, axes)
    program.model.metadata_props.update(metadata)
    for node in program.model.graph.all_nodes():
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)  # it holds paths of this machine
    writer.write(program.model, path)
    _compare(graph, examples, path)


def _dynamic_axes(name: str, shapes: Sequence[torch.Size], length: str, is_decoder: bool) -> Iterator[tuple[int, str]]:
    for axis in (axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1):
        if not axis:
            yield axis, "batch"
        elif name.startswith("pixel"):
            yield axis, "width" if axis == len(shapes[0]) - 1 else "height"
        elif is_decoder:
            yield (
                axis,
                {"input_ids": "sequence", "attention_mask": "total", "past": "past"}.get(name.split(".")[0], length),
            )
        else:
            yield axis, length


def _name_dimensions(model: ir.Model, axes: dict[str, dict[int, str]]) -> None:
    """Give the inputs' dimensions names that `--dim` can take. Inner ones are inferred again when they are needed."""
    names: dict[object, str] = {}
    for value in model.graph.inputs:
        own = axes[str(value.name)]
        names |= {dim: own[axis] for axis, dim in enumerate(value.shape or ()) if not isinstance(dim, int)}
        value.shape = ir.Shape(
            [dim if isinstance(dim, int) else own[axis] for axis, dim in enumerate(value.shape or ())]
        )
    for value in (value for node in model.graph.all_nodes() for value in node.outputs if value.shape is not None):
        value.shape = ir.Shape([dim if isinstance(dim, int) else names.get(dim) for dim in value.shape or ()])


def _compare(graph: _Graph, examples: Sequence[Tensors], path: Path) -> None:
    report_progress("comparing the export with PyTorch")
    harness = OnnxHarness(reader.read(path), files=[path])
    with harness.load() as run:
        for example in examples:
            expected = {name: each.numpy() for name, each in graph.function(example).items()}
            actual = run(harness.feed({name: each.numpy() for name, each in example.items()}))
            if found := next(differences(expected, actual, _TOLERANCE), None):
                reason = f"after PyTorch's export to ONNX, the output {found}"
                raise MismatchError(Verification("different", reason), [], [])
