"""Exports of `transformers` models, kept between runs, as each takes from seconds to minutes."""

from importlib import metadata
from pathlib import Path

from passwright.backends import cache
from passwright.base.files import atomic_folder, contents_digest, locked, writing_to
from passwright.sources.origins import ENCODER, Origin, library_errors

_WEIGHTS_AND_SETTINGS = (".bin", ".json", ".safetensors")


def exported(origin: Origin) -> dict[str, Path]:
    """The ONNX file of each of the model's graphs, by the names that `Source` has."""
    with library_errors(f"cannot export {origin.location}"):
        from passwright.sources import exporting

        versions = [metadata.version(name) for name in ("torch", "transformers", "onnxscript")]
        # A download lies in a folder that is named after its commit.
        home = origin.file("config.json").parent
        files = sorted(each for each in home.iterdir() if each.suffix in _WEIGHTS_AND_SETTINGS)
        key = cache.key(versions, home.name if origin.is_remote else contents_digest(files))
        folder = cache.folder() / "exports" / key
        with writing_to(folder):
            cache.folder().mkdir(0o700, parents=True, exist_ok=True)
            folder.parent.mkdir(exist_ok=True)
        with locked(folder):
            if not folder.exists():
                with atomic_folder(folder) as scratch:
                    exporting.export(origin, scratch / "model.onnx", scratch / f"{ENCODER}.onnx")
    encoder = folder / f"{ENCODER}.onnx"
    return {"": folder / "model.onnx"} | ({ENCODER: encoder} if encoder.exists() else {})
