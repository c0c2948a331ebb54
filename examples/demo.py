"""Compile a real model for an accelerator: for Qualcomm's NPU where its compiler is installed, and else for NNAPI."""

import argparse
import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np

# "the quick brown fox jumps over the lazy dog." in BERT's tokens, padded to 16.
TOKENS = np.array([[101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102, 0, 0, 0, 0]])

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", help="an .onnx file; by default Xenova/all-MiniLM-L6-v2 is downloaded")
parser.add_argument("--backend", default="qnn:SM8850" if importlib.util.find_spec("onnxruntime_qnn") else "nnapi")
arguments = parser.parse_args()

Path("build").mkdir(exist_ok=True)
model, options = arguments.model, []
if model is None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    # An NPU needs fixed shapes, and its number formats need real inputs.
    sample = {"input_ids": TOKENS, "attention_mask": np.sign(TOKENS), "token_type_ids": np.zeros_like(TOKENS)}
    np.savez("build/sample.npz", **sample)
    options = ["--inputs", "build/sample.npz", *(f"--fix-shape={name}=1,16" for name in sample)]

command = ["compile", model, "-b", arguments.backend, *options, "-o", "build/demo.onnx", "--report", "build/demo.html"]
print("$ passwright", shlex.join(command), flush=True)
if status := subprocess.run([sys.executable, "-m", "passwright", *command]).returncode:
    sys.exit(status)
print("\nOpen build/demo.html to see the plan. docs/guide.md explains each step.")
