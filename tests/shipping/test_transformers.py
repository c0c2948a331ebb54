"""Folders that `transformers` has saved, with tiny random models in them."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import tokenizers
import torch
import transformers
from PIL import Image

import passwright as pw
from support import normal

WORDS = ["[PAD]", "[UNK]", "one", "two", "three", "and", "four", "good", "bad", *(f"w{at}" for at in range(23))]


def save(kind, config, processor=None):
    torch.manual_seed(0)
    (model := kind(config).eval()).save_pretrained("model")
    if processor is None:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        processor = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]")
    processor.save_pretrained("model")
    return model


def test_a_classifier_from_text_in_folders_by_class():
    config = transformers.DistilBertConfig(
        vocab_size=32, dim=16, n_layers=1, n_heads=2, hidden_dim=16, id2label={0: "SAD", 1: "GLAD"}
    )
    model = save(transformers.DistilBertForSequenceClassification, config)
    for name, text in ("glad", "good\none good two\n"), ("sad", "bad and bad\n"):
        Path("reviews", name).mkdir(parents=True)
        Path("reviews", name, "lines.txt").write_text(text)
    pw.optimize("model", inputs="reviews", dims={"batch": 1, "sequence": 6}, output="out.onnx")
    ids = np.int64([[2, 7, 3]])
    got = pw.Runner("out.onnx")({"input_ids": ids, "attention_mask": np.ones_like(ids)})["logits"]
    np.testing.assert_allclose(got, model(torch.tensor(ids)).logits.detach(), atol=1e-5)
    right = [
        model(torch.tensor([each])).logits.argmax() == label
        for each, label in (([7], 1), ([2, 7, 3], 1), ([8, 5, 8], 0))
    ]
    half = pw.optimize("model", inputs="reviews", precision="float16").accuracy
    assert (half.metric, half.max_error) == ("in a probability", 0.02)
    assert pw.verify("model", "out.onnx", inputs="reviews", max_error=0.01).verdict.accuracy.task.other.mean == np.mean(
        right
    )


def test_pictures_and_camera_input_follow_the_processor():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    processor = transformers.ViTImageProcessor(
        size={"height": 16, "width": 16}, image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4]
    )
    model = save(transformers.ResNetForImageClassification, config, processor)
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Path("photos").mkdir()
    Image.fromarray(pixels).convert("RGBA").save("photos/a.png")
    result = pw.optimize("model", inputs="photos", camera="bgr")
    want = model(**processor(pixels, return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(pw.Runner(result.model)((pixels[None, ..., ::-1],))["logits"], want, atol=1e-4)
    Path("photos/b.jpg").write_text("no picture")
    with pytest.raises(pw.InputError, match=r"cannot read photos/b\.jpg"):
        pw.optimize("model", inputs="photos")


def test_an_encoder_decoder_becomes_two_graphs_from_sound():
    sizes = {
        f"{side}_{key}": size
        for side in ("encoder", "decoder")
        for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    marks = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(
        vocab_size=32, d_model=16, num_mel_bins=8, max_source_positions=50, **sizes, **marks
    )
    model = save(
        transformers.WhisperForConditionalGeneration,
        config,
        extractor := transformers.WhisperFeatureExtractor(8, chunk_length=1),
    )
    soundfile.write("stereo.wav", normal(22050, 2) / 10, 44100)
    result = pw.optimize("model", inputs="stereo.wav", static_cache=8, output="out.onnx")
    assert result.verification and result.others["encoder"].verification
    features = extractor(normal(8000) / 10, sampling_rate=16000, return_tensors="np")["input_features"]
    encoded = pw.Runner("out.encoder.onnx")({"input_features": features})
    got = pw.Runner("out.onnx").sequence()(encoded | {"input_ids": [[1, 5, 9]]})["logits"]
    want = model(torch.tensor(features), decoder_input_ids=torch.tensor([[1, 5, 9]])).logits.detach()
    np.testing.assert_allclose(got, want, atol=1e-4)
    assert pw.verify("model", "out.encoder.onnx", inputs="stereo.wav", max_error=0.001)
    with pytest.raises(pw.InputError, match="an encoder and a decoder"):
        pw.load("model")


def test_no_code_of_a_folder_runs():
    Path("model").mkdir()
    Path("model/own.py").write_text("open('ran', 'w')")
    Path("model/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(pw.InputError, match="needs code from the repository"):
        pw.load("model")
    assert not Path("ran").exists()


def test_a_name_that_is_none_is_refused():
    with pytest.raises(pw.InputError, match="write hf:OWNER/NAME"):
        pw.load("hf:gpt2")
