"""Turn speech into text with the two graphs that passwright makes of Whisper.

usage: transcribe.py MODEL.onnx SPEECH.wav
MODEL.onnx is from `passwright optimize hf:openai/whisper-tiny --inputs recordings --static-cache 64 -o MODEL.onnx`.
"""

import sys
from pathlib import Path

import soundfile
import soxr
from transformers import WhisperProcessor

import passwright as pw

model, speech = map(Path, sys.argv[1:])
processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
sound, rate = soundfile.read(speech, dtype="float32", always_2d=True)
features = processor(soxr.resample(sound.mean(1), rate, 16000), sampling_rate=16000, return_tensors="np")

encoded = pw.Runner(model.with_suffix(".encoder.onnx"))(dict(features))
sequence = pw.Runner(model).sequence()
tokens = processor.tokenizer.convert_tokens_to_ids(
    ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
)
while len(tokens) < sequence.capacity and tokens[-1] != processor.tokenizer.eos_token_id:
    logits = sequence(encoded | {"input_ids": [tokens[sequence.length :]]})["logits"]
    tokens.append(int(logits[0, -1].argmax()))
print(processor.decode(tokens, skip_special_tokens=True).strip())
