"""A 6-layer BERT under `torch.compile(backend="passwright")` beside eager PyTorch, on one thread.

    python benchmarks/runtimes_torch.py

The weights are random, so nothing is downloaded. Figures are medians of ratios of CPU time within a round.
"""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from runtimes import bare_onnxruntime, rounds_of
from transformers import BertConfig, BertModel

import passwright as pw

SIZES = [(128, 16), (256, 32), (384, 16), (384, 128), (768, 32)]
"""Hidden size and tokens."""
BACKENDS = {"all taken": "onnxruntime", "gelu refused": ~pw.ops("gelu")}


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
    contenders, plans, waits = {"eager": functools.partial(model, **inputs)}, [], []
    torch.compiler.reset()
    for name, backend in BACKENDS.items():
        compiled = torch.compile(model, backend="passwright", options={"backend": backend, "on_plan": plans.append})
        contenders[name], start = functools.partial(compiled, **inputs), time.perf_counter()
        got, want = contenders[name]().last_hidden_state, contenders["eager"]().last_hidden_state
        waits.append(time.perf_counter() - start)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
    times = rounds_of(contenders | {"by hand": by_hand(model, inputs)}, 8)
    return [
        f"{statistics.median(times['eager']) * 1000:.1f}",
        f"{statistics.median(times['eager'] / times['by hand']):.2f}",
        *(
            f"{statistics.median(times['eager'] / times[name]):.2f} ({len(plan.partitions)}, {wait:.0f} s)"
            for name, plan, wait in zip(BACKENDS, plans, waits, strict=True)
        ),
    ]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| hidden | tokens | eager ms | speed-up by hand | ours (partitions, first call) | with gelu refused |")
    print("|---" * 6 + "|")
    with torch.no_grad():
        for hidden, tokens in SIZES:
            print(f"| {hidden} | {tokens} | {' | '.join(compare(hidden, tokens))} |", flush=True)


if __name__ == "__main__":
    main()
