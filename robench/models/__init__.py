"""Importing this package registers FDT, and a nano DeiT, with timm."""

from robench.models.fdt import FDT
from robench.runtime.classifier import Gated, GateMode

__all__ = ["FDT", "GateMode", "Gated"]
