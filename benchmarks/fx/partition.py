"""Planning and fusing PyTorch graphs: passwright, its drop-in partitioner and torch's, in one run.

usage: python benchmarks/fx/partition.py [--sizes 1000 10000 100000] [--torch-up-to 3000] [--no-llama]

Times are CPU seconds. torch's time and memory grow faster than the square of the size, so it stops early.
"""

import argparse
import gc
import operator
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.passes.infra import partitioner as torch_partitioner
from torch.fx.passes.operator_support import create_op_support

import passwright as pw
from passwright.compat import partitioner as drop_in

SUPPORT = create_op_support(lambda _, node: node.op.startswith("call") and "softmax" not in str(node.target))
BLOCK = 80
"""Nodes between two refused ops, about as in a transformer layer."""


def residual_stack(size: int) -> torch.fx.GraphModule:
    graph = torch.fx.Graph()
    values = [graph.placeholder("x")]
    for at in range(1, size + 1):
        if at % BLOCK == BLOCK // 2:
            values.append(graph.call_function(torch.softmax, (values[-1], -1)))
        elif at % 4 == 0:
            values.append(graph.call_function(operator.add, (values[-1], values[-4])))
        else:
            values.append(graph.call_function(torch.sin, (values[-1],)))
    graph.output(values[-1])
    return torch.fx.GraphModule({}, graph)


def llama() -> Callable[[], torch.fx.GraphModule]:
    from transformers import AutoModel, LlamaConfig

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 128}
    config = LlamaConfig(num_hidden_layers=32, num_key_value_heads=2, use_cache=False, **sizes)
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    return torch.export.export(model, (torch.zeros(1, 16, dtype=torch.int64),)).module


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[Any, float]:
    """The least time of some runs. Collecting first keeps one run's garbage out of the next."""
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.process_time()
        result = work()
        times.append(time.process_time() - start)
    return result, min(times)


def native(module: torch.fx.GraphModule) -> tuple[int, float, float]:
    plan, planning = timed(lambda: pw.partition(module, SUPPORT), 3)
    return len(plan.partitions), planning, timed(lambda: pw.fuse(module, plan))[1]


def in_place(api: Any, module: torch.fx.GraphModule, repeats: int) -> tuple[int, float, float]:
    def propose() -> tuple[Any, list[Any]]:
        planner = api.CapabilityBasedPartitioner(module, SUPPORT, allows_single_node_partition=True)
        return planner, planner.propose_partitions()

    (planner, partitions), planning = timed(propose, repeats)
    return len(partitions), planning, timed(lambda: planner.fuse_partitions(partitions))[1]


def compare(name: str, build: Callable[[], torch.fx.GraphModule], torch_up_to: int) -> None:
    size = len(build().graph.nodes)
    rows = {"passwright": native(build()), "drop-in": in_place(drop_in, build(), 3)}
    if size <= torch_up_to:
        rows["torch"] = in_place(torch_partitioner, build(), 1)
    for tool, (count, *times) in rows.items():
        ratios = [f"{slow / fast:,.1f}x" for slow, fast in zip(rows["torch"][1:], times)] if "torch" in rows else "--"
        cells = [name, f"{size:,}", tool, count, f"{times[0]:.3f}", ratios[0], f"{times[1]:.2f}", ratios[1]]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time planning and fusing beside torch.")
    parser.add_argument("--sizes", type=int, nargs="*", default=[1000, 2500, 10_000, 100_000])
    parser.add_argument("--torch-up-to", type=int, default=3000, help="the most nodes to give torch")
    parser.add_argument("--no-llama", action="store_true", help="leave out the model that needs transformers")
    options = parser.parse_args()
    print("| graph | nodes | tool | partitions | plan, s | against torch | fuse, s | against torch |")
    print("|---" * 8 + "|")
    if not options.no_llama:
        compare("Llama, 32 layers", llama(), options.torch_up_to)
    for size in options.sizes:
        compare("residual stack", lambda size=size: residual_stack(size), options.torch_up_to)


if __name__ == "__main__":
    main()
