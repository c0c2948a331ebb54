"""Export published models of further families at a batch of 1, each with two inputs of the same shapes, for `npu.py`.

usage: published.py DIR [NAME ...]
The inputs are small, because the emulator is slow.
"""

import sys

import numpy as np
from corpus import RANDOM, build_all, export, text


def picture(_, __):
    """Noise that is smooth at several scales, as photographs are."""
    layers = (np.kron(RANDOM.standard_normal((1, 3, 112 // n, 112 // n)), np.ones((n, n))) for n in (2, 8, 28))
    return {"pixel_values": (sum(layers) / 2).astype(np.float32)}


def vowel(_, __):
    """Half a second of a pitch with its harmonics, at unit variance."""
    phase = np.arange(8000) * 2 * np.pi * RANDOM.uniform(110, 220) / 16000
    wave = sum(RANDOM.uniform() * np.sin(k * phase) / k for k in range(1, 12)) + 0.05 * RANDOM.standard_normal(8000)
    return {"input_values": (wave / wave.std()).astype(np.float32)[None]}


MODELS = {
    "albert": (lambda *_: text(1, 16), export, "albert/albert-base-v2", True),
    "dinov2": (picture, export, "facebook/dinov2-small", True),
    "flan_t5": (lambda *_: text(1, 16, "decoder_input_ids"), export, "google/flan-t5-small", True),
    "mpnet": (lambda *_: text(1, 16), export, "sentence-transformers/all-mpnet-base-v2", True),
    "wav2vec2": (vowel, export, "facebook/wav2vec2-base-960h", True),
}

if __name__ == "__main__":
    build_all(MODELS, *sys.argv[1:])
