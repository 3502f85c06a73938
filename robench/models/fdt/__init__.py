"""The Foveated Dynamic Transformer. Equation numbers are the paper's; block.py has the open choices.

Shapes: B images, N = 1 + P tokens (the class token, then P patches), C channels.
"""

from robench.models.fdt.network import FDT

__all__ = ["FDT"]
