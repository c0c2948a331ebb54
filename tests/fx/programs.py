"""Small programs, real models from tiny configurations, and ways to capture and compare them."""

import functools
from collections import Counter

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.passes.operator_support import create_op_support


def op_name(node):
    return getattr(node.target, "__name__", str(node.target)).split(".")[0]


def refusing(*names):
    return create_op_support(lambda _, node: node.op.startswith("call") and op_name(node) not in names)


def calls(model):
    """How often each op is called at the top level."""
    return Counter(op_name(node) for node in model.graph.nodes if node.op.startswith("call"))


def module_of(forward, **state):
    module = type("Program", (torch.nn.Module,), {"forward": forward})()
    for name, value in state.items():
        if type(value) is torch.Tensor:
            module.register_buffer(name, value.clone())
        else:
            setattr(module, name, value)
    return module.eval()


def export(function, *inputs, **options):
    module = function if isinstance(function, torch.nn.Module) else module_of(lambda self, *args: function(*args))
    return torch.export.export(module, inputs, **options)


def compiled_graph(function, *inputs, **options):
    """The graph that torch.compile hands to a backend, and its inputs."""
    captured = []

    def keep(module, examples):
        captured.append((module, examples))
        return module

    torch._dynamo.reset()
    torch.compile(function, backend=keep, fullgraph=True, **options)(*inputs)
    return captured[0]


def callable_of(model):
    return model.module() if isinstance(model, ExportedProgram) else model


def observe(model, *inputs):
    """The results of two calls, and what became of the inputs and the buffers."""
    module, inputs = callable_of(model), [each.clone() for each in inputs]
    torch.manual_seed(0)
    results = [torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, module(*inputs)) for _ in range(2)]
    return results, inputs, getattr(module, "state", None)


def llama_inputs(batch, length):
    return {"input_ids": torch.randint(0, 100, (batch, length))}


def t5_inputs(batch, length):
    return llama_inputs(batch, length) | {"decoder_input_ids": torch.randint(0, 100, (batch, length + 2))}


def resnet_inputs(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


INPUTS = {"llama": llama_inputs, "t5": t5_inputs, "resnet": resnet_inputs}


@functools.cache
def real_model(name, layers=2):
    """An exported model with a dynamic batch and, for text, dynamic lengths. Don't change it."""
    from transformers import AutoModel, LlamaConfig, ResNetConfig, T5Config

    torch.manual_seed(0)
    text = {"vocab_size": 100, "use_cache": False}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = {
        "llama": LlamaConfig(num_hidden_layers=layers, hidden_size=32, intermediate_size=48, **heads, **text),
        "t5": T5Config(num_layers=layers // 2, d_model=32, d_kv=8, d_ff=48, num_heads=4, **text),
        "resnet": ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[layers // 2] * 2),
    }[name]
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    for part in model.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            for tensor in (part.running_mean, part.running_var, part.weight.data, part.bias.data):
                tensor.uniform_(0.5, 1.5)
    inputs = INPUTS[name](2, 7)
    dynamic = {0: Dim.DYNAMIC} if name == "resnet" else {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    return torch.export.export(model, (), inputs, dynamic_shapes=dict.fromkeys(inputs, dynamic))
