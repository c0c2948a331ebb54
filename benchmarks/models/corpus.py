"""Build the models that the benchmarks run on, each with two sets of valid inputs. It takes about 1.7 GB.

usage: corpus.py DIR [NAME ...]
Writes DIR/NAME.onnx, DIR/NAME.0.npz and DIR/NAME.1.npz. Exports use the exporters' default settings.
A model that is there already is kept.
"""

import os
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
RANDOM = np.random.default_rng(0)


def text(batch, length, *extra):
    feed = {"input_ids": RANDOM.integers(5, 900, (batch, length)), "attention_mask": np.ones((batch, length), np.int64)}
    feed["attention_mask"][-1, -2:] = 0
    more = {"token_type_ids": 0 * feed["input_ids"], "decoder_input_ids": RANDOM.integers(5, 900, (batch, length // 2))}
    return feed | {name: more[name] for name in extra}


def prompt(batch, length):
    """Padded on the left, as for generating."""
    feed = text(batch, 64 if length == 16 else length)
    return feed | {"attention_mask": feed["attention_mask"][:, ::-1].copy()}


def image(batch, _):
    return {"pixel_values": RANDOM.standard_normal((batch, 3, 224, 224), np.float32)}


def speech(_, length):
    silent_noise = np.array([0, 1, 0], np.float32)
    return {"input": RANDOM.integers(3, 60, (1, length)), "input_lengths": np.array([length]), "scales": silent_noise}


def download(path, _, repository, file):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


def export(path, feeds, source, dynamo):
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *inputs):
            return self.inner(**dict(zip(feeds[0], inputs)))[0]

    torch.manual_seed(0)
    if isinstance(source, str):
        model = transformers.AutoModel.from_pretrained(source, attn_implementation="eager", dtype=torch.float32)
    else:
        model = transformers.AutoModel.from_config(transformers.LlamaConfig(**source), attn_implementation="eager")
    model.config.use_cache = False
    varying = {
        name: np.flatnonzero(np.not_equal(array.shape, feeds[1][name].shape)).tolist()
        for name, array in feeds[0].items()
    }
    if dynamo:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in varying.values())
        how = {"dynamic_shapes": (shapes,), "external_data": False, "verbose": False}
    else:
        how = {"dynamic_axes": {name: {0: "batch"} for name in varying}, "opset_version": 17}
    example = tuple(map(torch.from_numpy, feeds[0].values()))
    torch.onnx.export(
        FirstOutput(model).eval(), example, path, input_names=list(varying), output_names=["out"], dynamo=dynamo, **how
    )


def export_decoding_step(path, feeds, source):
    """With the key-value cache as inputs and outputs. Each feed gains the cache of all but its last few tokens."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    parts = [f"{layer}.{part}" for layer in range(model.config.num_hidden_layers) for part in ("key", "value")]

    class WithCache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, tokens, mask, past):
            cache = transformers.DynamicCache()
            for at in range(0, len(past), 2):
                cache.update(past[at], past[at + 1], at // 2)
            logits = self.inner(tokens, mask, past_key_values=cache, use_cache=True).logits
            return [logits] + [each for layer in cache.layers for each in (layer.keys, layer.values)]

    for feed, new in zip(feeds, (1, 4)):
        tokens, mask = (torch.from_numpy(feed[name]) for name in ("input_ids", "attention_mask"))
        with torch.no_grad():
            past = WithCache()(tokens[:, :-new], mask[:, :-new], [])[1:]
        feed["input_ids"] = feed["input_ids"][:, -new:].copy()
        feed |= {f"past.{part}": each.numpy() for part, each in zip(parts, past)}
    tokens, mask, *past = map(torch.from_numpy, feeds[1].values())
    free = torch.export.Dim.DYNAMIC
    torch.onnx.export(
        WithCache().eval(),
        (tokens, mask, past),
        path,
        input_names=list(feeds[1]),
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=({0: free, 1: free}, {0: free, 1: free}, [{0: free, 2: free}] * len(past)),
        external_data=False,
        verbose=False,
    )


NARROW_LLAMA = {
    "num_hidden_layers": 32,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
}
MODELS = {
    "distilgpt2": (text, export, "distilbert/distilgpt2", True),
    "llama32": (text, export, NARROW_LLAMA, True),
    "minilm": (lambda *size: text(*size, "token_type_ids"), download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": (speech, download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "resnet50": (image, export, "microsoft/resnet-50", True),
    "smollm": (prompt, export_decoding_step, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "t5": (lambda *size: text(*size, "decoder_input_ids"), export, "google-t5/t5-small", True),
    "vit": (image, export, "google/vit-base-patch16-224", False),
}


def build_all(models, place, *names):
    warnings.simplefilter("ignore")
    folder = Path(place)
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or models:
        if not (folder / f"{name}.1.npz").exists():
            draw, build, *details = models[name]
            feeds = [draw(2, 16), draw(3, 11)]
            build(folder / f"{name}.onnx", feeds, *details)
            for number, feed in enumerate(feeds):
                np.savez(folder / f"{name}.{number}.npz", **feed)
            print("built", name, flush=True)


if __name__ == "__main__":
    build_all(MODELS, *sys.argv[1:])
