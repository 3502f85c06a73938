"""`scripts/gpu-check`. It starts without the kit, so only `correctness` and `commands` may import packages."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
"""A clone, or a kit."""


class Refusal(Exception):
    """A mistake of the user's, with its fix."""
