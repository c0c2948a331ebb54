"""Delegates that stock ExecuTorch makes of small transformers, as exported and after `optimize`, and their times.

usage: delegates.py [--layers 2] [--dynamic] [MODEL_TYPE ...]
The models have random weights. XNNPACK lowers and runs them. With --dynamic, a text model is exported with a dynamic
length, and runs at another.
"""

import argparse
import functools
import statistics
import time

import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.runtime import Runtime
from runtimes import rounds_of

import passwright as pw

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
TEXT = {"vocab_size": 256, "use_cache": False, "num_key_value_heads": 4, "head_dim": 16, "pad_token_id": 0}


def row(kind, layers, is_dynamic):
    sees = kind in ("dinov2", "vit")
    config = transformers.AutoConfig.for_model(kind, **SIZES, **({"image_size": 32, "patch_size": 8} if sees else TEXT))
    config.return_dict, config.num_hidden_layers = False, layers
    model = transformers.AutoModel.from_config(config).eval()
    inputs = (torch.randn(1, 3, 32, 32) if sees else torch.randint(1, 256, (1, 16)),)
    shapes = ({1: torch.export.Dim("length", min=2, max=64)},) if is_dynamic and not sees else None
    programs = {"before": torch.export.export(model, inputs, dynamic_shapes=shapes)}
    inputs = (torch.randint(1, 256, (1, 23)),) if shapes else inputs
    start = time.process_time()
    programs["after"] = pw.optimize(programs["before"], backend=XnnpackPartitioner(), strict=True).model
    seconds, counts, loaded = {"optimize": time.process_time() - start}, [], {}
    for name, program in programs.items():
        lenient, start = EdgeCompileConfig(_check_ir_validity=False), time.process_time()
        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()], compile_config=lenient)
        seconds[name] = time.process_time() - start
        counts.append(len(edge.exported_program().graph.find_nodes(op="get_attr")))
        loaded[name] = Runtime.get().load_program(edge.to_executorch().buffer)
    calls = {name: functools.partial(each.load_method("forward").execute, inputs) for name, each in loaded.items()}
    torch.testing.assert_close(calls["after"]()[0], model(*inputs)[0], rtol=1e-3, atol=1e-3)
    times = rounds_of(calls, 2)
    running, working = statistics.median(times["after"] / times["before"]), seconds["optimize"] / seconds["before"]
    return f"| {kind} | {counts[0]} | {counts[1]} | {running:.2f} | {working:.1f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Count the delegates that ExecuTorch makes.")
    parser.add_argument("kinds", nargs="*", default=["bert", "llama", "vit"])
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--dynamic", action="store_true")
    options = parser.parse_args()
    print("| model | delegates | after `optimize` | time to run | `optimize` over lowering |\n|---|---|---|---|---|")
    with torch.no_grad():
        for kind in options.kinds:
            print(row(kind, options.layers, options.dynamic), flush=True)
