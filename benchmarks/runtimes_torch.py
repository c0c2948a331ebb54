"""A 6-layer BERT under `torch.compile(backend="passwright")` beside eager PyTorch, on one thread.

    python benchmarks/runtimes_torch.py

The weights are random, so nothing is downloaded. Figures are medians of ratios of CPU time within a round.
"""

import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from runtimes import bare_onnxruntime, rounds_of
from transformers import BertConfig, BertModel

SIZES = [(128, 16), (256, 32), (384, 16), (384, 128), (768, 32)]
"""Hidden size and tokens."""
OPTIONS = {
    "onnxruntime": {"backend": "onnxruntime"},
    "inductor": {"backend": "inductor"},
    "tuned": {"backend": ["onnxruntime", "inductor"], "tune": True},
}


def by_hand(model: torch.nn.Module, inputs: dict) -> Callable[[], list]:
    """The whole model exported to ONNX, on a bare onnxruntime session."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        torch.onnx.export(model, (), path, kwargs=inputs, external_data=False, verbose=False)
        return bare_onnxruntime(path, {name: tensor.numpy() for name, tensor in inputs.items()})


def compare(hidden: int, tokens: int) -> list[str]:
    config = BertConfig(
        num_hidden_layers=6,
        hidden_size=hidden,
        num_attention_heads=hidden // 32,
        intermediate_size=4 * hidden,
        use_cache=False,
    )
    model = BertModel(config).eval()
    inputs = {"input_ids": torch.randint(1000, (1, tokens)), "attention_mask": torch.ones(1, tokens, dtype=torch.long)}
    contenders = {"eager": functools.partial(model, **inputs)}
    torch.compiler.reset()
    for name, options in OPTIONS.items():
        contenders[name] = functools.partial(torch.compile(model, backend="passwright", options=options), **inputs)
    contenders["bare inductor"] = functools.partial(torch.compile(model), **inputs)
    for contender in contenders.values():
        torch.testing.assert_close(contender()[0], contenders["eager"]()[0], rtol=1e-3, atol=1e-4)
    times = rounds_of(contenders | {"by hand": by_hand(model, inputs)}, 8)
    gains = {name: statistics.median(times["eager"] / each) for name, each in times.items()}
    best = max(gains[name] for name in ("eager", "onnxruntime", "inductor", "bare inductor"))
    return [
        f"{statistics.median(times['eager']) * 1000:.1f}",
        *(f"{gain:.2f}" for gain in [*gains.values()][1:]),
        f"{best / gains['tuned']:.2f}",
    ]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"| hidden | tokens | eager ms | {' | '.join(OPTIONS)} | bare inductor | by hand | tuned / best |")
    print("|---" * 9 + "|")
    with torch.no_grad():
        for hidden, tokens in SIZES:
            print(f"| {hidden} | {tokens} | {' | '.join(compare(hidden, tokens))} |", flush=True)


if __name__ == "__main__":
    main()
