"""Delegates that stock ExecuTorch makes of small transformers, as exported and after `optimize`, and their times.

usage: delegates.py [MODEL_TYPE ...]
Each model has two layers and random weights. XNNPACK lowers and runs them.
"""

import functools
import statistics
import sys

import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from runtimes import rounds_of

import passwright as pw

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
TEXT = {"vocab_size": 256, "use_cache": False, "num_key_value_heads": 4, "head_dim": 16, "pad_token_id": 0}


def row(kind):
    sees = kind in ("dinov2", "vit")
    config = transformers.AutoConfig.for_model(kind, **SIZES, **({"image_size": 32, "patch_size": 8} if sees else TEXT))
    config.return_dict = False
    model = transformers.AutoModel.from_config(config).eval()
    inputs = (torch.randn(1, 3, 32, 32) if sees else torch.randint(1, 256, (1, 16)),)
    programs = {"before": torch.export.export(model, inputs)}
    programs["after"] = pw.optimize(programs["before"], backend=XnnpackPartitioner(), strict=True).model
    counts, loaded = [], {}
    for name, program in programs.items():
        lenient = EdgeCompileConfig(_check_ir_validity=False)
        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], compile_config=lenient)
        counts.append(len(edge.exported_program().graph.find_nodes(op="get_attr")))
        loaded[name] = Runtime.get().load_program(edge.to_executorch().buffer)
    calls = {name: functools.partial(each.load_method("forward").execute, inputs) for name, each in loaded.items()}
    torch.testing.assert_close(calls["after"]()[0], model(*inputs)[0], rtol=1e-3, atol=1e-3)
    times = rounds_of(calls, 2)
    return f"| {kind} | {counts[0]} | {counts[1]} | {statistics.median(times['after'] / times['before']):.2f} |"


if __name__ == "__main__":
    print("| model | delegates | after `optimize` | time |\n|---|---|---|---|")
    with torch.no_grad():
        for kind in sys.argv[1:] or ("bert", "llama", "vit"):
            print(row(kind), flush=True)
