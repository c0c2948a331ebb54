"""Plant one wrong rewrite among the correct ones in an exported model, and see what is blamed.

usage: python benchmarks/fx/blame.py [--faults 100] [--layers 4] [--seed 0]

Every fault that is planted counts. None is planted where it provably changes nothing, as in joining a value to itself.
Verification gets no inputs beyond the program's own example.
"""

import argparse
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx import Node
from transformers import AutoModel, LlamaConfig, ResNetConfig, T5Config

import passwright as pw
from passwright.fx import Builder, rule
from passwright.instruments import Instrument


def weight_edited_in_place(node: Node, op: Builder) -> Node:
    op.tensor(node.args[1]).mul_(1.5)
    return op(node.target, *node.args)


def wrong_at_other_batch(node: Node, op: Builder) -> Node:
    """Right for the batch of 2 that the model was exported with."""
    result = op(node.target, *node.args)
    return op.div(op.mul(result, op.sym_size.int(result, 0)), 2)


def swapped_operands(node: Node, op: Builder) -> Node | None:
    parts = node.args[0]
    return None if parts == parts[::-1] else op.cat(parts[::-1], *node.args[1:])


FAULTS: dict[str, tuple[str, Callable[[Node, Builder], Node | None]]] = {
    "saturates at 50": ("linear", lambda n, op: op.clamp(op(n.target, *n.args), max=50)),
    "wrong at zero": ("silu", lambda n, op: op.masked_fill(op.silu(n.args[0]), op.eq(n.args[0], 0), 1)),
    "flushes small values": ("relu", lambda n, op: op.threshold(n.args[0], 0.01, 0)),
    "swapped operands": ("cat", swapped_operands),
    "wrong axis": ("softmax", lambda n, op: op.softmax(n.args[0], -2)),
    "dropped epsilon": ("rsqrt", lambda n, op: op.rsqrt(n.args[0].args[0])),
    "lost broadcast": ("mul", lambda n, op: op.mul(n.args[0], op.amax(n.args[1]))),
    "weight edited in place": ("linear", weight_edited_in_place),
    "another batch size": ("matmul", wrong_at_other_batch),
    "lost sign": ("neg", lambda n, op: n.args[0]),
    "sum for mean": ("mean", lambda n, op: op.sum(*n.args)),
    "wrong activation": ("silu", lambda n, op: op.gelu(n.args[0])),
    "lost activation": ("relu", lambda n, op: n.args[0]),
    "flipped kernel": ("conv2d", lambda n, op: op(n.target, n.args[0], op.flip(n.args[1], [1]), *n.args[2:])),
    "dropped shift": ("batch_norm", lambda n, op: op(n.target, *n.args[:2], None, *n.args[3:])),
}


def inputs_for(name: str, batch: int) -> dict[str, torch.Tensor]:
    if name == "resnet":
        return {"pixel_values": torch.randn(batch, 3, 32, 32)}
    names = ["input_ids", "decoder_input_ids"] if name == "t5" else ["input_ids"]
    return {each: torch.randint(0, 100, (batch, 7 + at)) for at, each in enumerate(names)}


def exported(name: str, layers: int) -> ExportedProgram:
    text = {"vocab_size": 100, "use_cache": False}
    config = {
        "llama": LlamaConfig(
            num_hidden_layers=layers, hidden_size=64, intermediate_size=96, num_attention_heads=4, **text
        ),
        "t5": T5Config(num_layers=layers // 2, d_model=64, d_kv=16, d_ff=96, num_heads=4, **text),
        "resnet": ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[layers] * 2),
    }[name]
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # untrained gains and shifts are 1 and 0, which would hide faults
            parameter.data += 0.2 * torch.randn_like(parameter)
    inputs = inputs_for(name, 2)
    return torch.export.export(model, (), inputs, dynamic_shapes={each: {0: Dim.DYNAMIC} for each in inputs})


def planted(root: str, wrong: Callable[[Node, Builder], Node | None], victim: str) -> Any:
    def fault(node: Node, op: Builder) -> Node | None:
        if node.name != victim or node.meta.get("planted"):
            return None
        made = wrong(node, op)
        if made is not None:
            made.meta["planted"] = True  # it takes the victim's name, and must not be rewritten in turn
        return made

    return rule(root)(fault)


class Runs(Instrument):
    """Counts how often the pipeline is run: an instrument may veto, and so is asked, in each of them."""

    count = 0

    def allow(self, step: Any) -> bool:
        self.count += step.name == "dead_code" and step.node is None
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description="Plant faults in exported models and trace them.")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    torch.manual_seed(options.seed)
    torch.set_grad_enabled(False)
    models, clean = {name: exported(name, options.layers) for name in ("llama", "t5", "resnet")}, {}
    for name, model in models.items():
        pw.optimize(model)  # fills torch's caches, as they will be for the runs that are compared with the next
        start, result = time.process_time(), pw.optimize(model)
        clean[name] = time.process_time() - start
        print(f"{name}: {len(result.trace)} steps, {result.verification}")

    outcomes, kinds, runs, costs = Counter[str](), set(), [], []
    while outcomes.total() < options.faults:
        name, kind = rng.choice(list(models)), rng.choice(list(FAULTS))
        model, (root, wrong) = models[name], FAULTS[kind]
        sites = [n.name for n in model.graph.nodes if str(n.target).startswith(f"aten.{root}.") and n.users]
        if not sites:
            continue
        victim, counter = rng.choice(sites), Runs()
        pipeline = pw.Pipeline.parse("default", ir="fx").add(planted(root, wrong, victim), after="no_op_dropout")
        try:
            faulty = pipeline(model)
        except pw.PassError:
            continue  # this kind of fault does not fit this node
        if all(step.name != "fault" for step in faulty.trace):
            continue
        start, blamed = time.process_time(), None
        try:
            pw.optimize(model, passes=pipeline, instruments=[counter])
        except pw.MismatchError as error:
            blamed = [(each.step, each.node) for each in error.culprits]
        outcome = "exact" if blamed == [("fault", victim)] else "missed" if blamed is None else "wrong"
        if outcome != "exact":
            print(f"{outcome}: {kind} at {victim} in {name}; blamed {blamed}")
        outcomes[outcome] += 1
        kinds.add(kind)
        runs.append(counter.count)
        costs.append((time.process_time() - start) / clean[name])
    detected = outcomes["exact"] + outcomes["wrong"]
    print(f"{detected} of {outcomes.total()} detected, {outcomes['exact']} of those traced, of {len(kinds)} kinds")
    print(f"median: {statistics.median(runs)} runs of the pipeline, {statistics.median(costs):.1f} times a clean run")


if __name__ == "__main__":
    main()
