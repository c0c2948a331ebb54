"""Compile a real model for an accelerator: optimise, verify, partition and fuse it."""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", help="an .onnx file; by default Xenova/all-MiniLM-L6-v2 is downloaded")
parser.add_argument("--backend", default="nnapi")
arguments = parser.parse_args()

model = arguments.model
if model is None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download

    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

Path("build").mkdir(exist_ok=True)
command = ["compile", model, "--backend", arguments.backend, "-o", "build/demo.onnx", "--report", "build/demo.html"]
print("$ passwright", shlex.join(command), flush=True)
sys.exit(subprocess.run([sys.executable, "-m", "passwright", *command]).returncode)
