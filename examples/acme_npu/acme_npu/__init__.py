"""passwright's support for an imaginary accelerator."""

from pathlib import Path

TABLE = Path(__file__).with_name("ops.toml")
