"""Importing this package registers FDT, and a nano DeiT, with timm."""

from robench.models.fdt import FDT
from robench.models.fdt import variants as _variants  # noqa: F401
from robench.models.gating import Gated, GateMode

__all__ = ["FDT", "GateMode", "Gated"]
