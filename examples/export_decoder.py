"""Export a published language model with its cache, and save a prompt for it.

usage: export_decoder.py NAME
It writes decoder.onnx and prompt.npz. NAME is on the Hugging Face hub, such as distilbert/distilgpt2.
"""

import os
import sys

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
import transformers


class WithCache(torch.nn.Module):
    """Takes and gives the cache as a flat list of keys and values."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask, past):
        cache = transformers.DynamicCache()
        for at in range(0, len(past), 2):
            cache.update(past[at], past[at + 1], at // 2)
        logits = self.model(tokens, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return [logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))]


def export(name):
    decoder = WithCache(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).eval()
    tokens, mask = torch.arange(14).view(2, 7), torch.ones(2, 7, dtype=torch.int64)
    with torch.no_grad():
        _, *past = decoder(tokens[:, :4], mask[:, :4], [])
    free = torch.export.Dim.DYNAMIC
    torch.onnx.export(
        decoder,
        (tokens[:, 4:].clone(), mask, past),
        "decoder.onnx",
        input_names=["input_ids", "attention_mask", *(f"past.{at}" for at in range(len(past)))],
        output_names=["logits", *(f"present.{at}" for at in range(len(past)))],
        dynamic_shapes=({0: free, 1: free}, {0: free, 1: free}, [{0: free, 2: free}] * len(past)),
        verbose=False,
    )
    np.savez("prompt.npz", **transformers.AutoTokenizer.from_pretrained(name)(["The history of the bicycle begins"]))


if __name__ == "__main__":
    export(*sys.argv[1:])
