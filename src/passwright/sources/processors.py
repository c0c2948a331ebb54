"""A model's own tokenizer, image processor or feature extractor, which make arrays of text, pictures and sound."""

import functools
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from passwright.base.errors import InputError
from passwright.sources.media import PICTURES, read_picture, read_sound
from passwright.sources.origins import Origin, library_errors
from passwright.verification.executable import Values

_LONGEST_TEXT = 2**17
"""A tokenizer that states a greater length has no limit."""


class Processor:
    """Each part is loaded when it is first needed."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def arrays(self, item: str | Path, inputs: Collection[str], length: int | None) -> Values:
        """One sample for a model with these `inputs`: of a line of text, padded to any `length`, or of a file."""
        if isinstance(item, str):
            fixed: dict[str, Any] = {"padding": "max_length", "max_length": length} if length else {}
            is_limited = bool(length) or self._tokenizer.model_max_length < _LONGEST_TEXT
            return self._made(
                self._tokenizer, item, truncation=is_limited, return_token_type_ids="token_type_ids" in inputs, **fixed
            )
        if item.suffix.lower() in PICTURES:
            return self._made(self._for_pictures, read_picture(item))
        rate = self._for_sound.sampling_rate
        return self._made(self._for_sound, read_sound(item, rate), sampling_rate=rate)

    def made_up(self, input_name: str, batch: int, size: int) -> Values:
        """A batch for a model whose main input has this name. A larger `size` gives a longer or larger one."""
        rng = np.random.default_rng(size)
        if input_name == "input_ids":
            if self._tokenizer.pad_token is None:
                self._tokenizer.pad_token = self._tokenizer.eos_token
            texts = ["one two three " * (2 + size) + "and four " * row for row in range(batch)]
            return self._made(self._tokenizer, texts, padding=True)
        if input_name == "pixel_values":
            picture = (96 + 32 * size, 160 - 16 * size, 3)
            return self._made(
                self._for_pictures, [rng.integers(256, size=picture, dtype=np.uint8) for _ in range(batch)]
            )
        if input_name not in ("input_features", "input_values"):
            raise InputError(
                f"its input '{input_name}' is no text, picture or sound; export it yourself, with an example"
            )
        rate = self._for_sound.sampling_rate
        sounds = [rng.normal(0, 0.1, rate + size * rate // 2).astype(np.float32) for _ in range(batch)]
        return self._made(self._for_sound, sounds, sampling_rate=rate)

    def pixel_settings(self) -> dict[str, Any]:
        """What it does to a pixel, as the options of those names take it."""
        own = self._for_pictures
        settings = {"pixel_scale": float(own.rescale_factor) if getattr(own, "do_rescale", False) else 1.0}
        order = "bgr" if getattr(own, "do_flip_channel_order", False) else "rgb"
        if not getattr(own, "do_normalize", False):
            return settings | {"pixel_order": order}
        mean, deviation = (np.ravel(each).tolist() for each in (own.image_mean, own.image_std))
        return settings | {"pixel_order": order, "pixel_mean": mean, "pixel_std": deviation}

    def _made(self, part: Any, given: Any, **options: Any) -> Values:
        with library_errors(f"the processor of {self._origin.location} fails"):
            return {name: np.asarray(each) for name, each in part(given, return_tensors="np", **options).items()}

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return self._part("AutoTokenizer", "text")

    @functools.cached_property
    def _for_pictures(self) -> Any:
        return self._part("AutoImageProcessor", "pictures")

    @functools.cached_property
    def _for_sound(self) -> Any:
        return self._part("AutoFeatureExtractor", "sound")

    def _part(self, kind: str, subject: str) -> Any:
        if self._origin.location is None:
            raise InputError(f"the model has no processor for {subject} beside it; give --preprocess FILE.py:FUNCTION")
        with library_errors(f"cannot load a processor for {subject} from {self._origin.location}"):
            import transformers

            return self._origin.loaded(getattr(transformers, kind))
