"""The Foveated Dynamic Transformer. Equation numbers are the paper's; docs/model.md has the open choices.

Shapes: B images, N = 1 + P tokens (the class token, then P patches), C channels.
"""

from robench.models.fdt.block import Fixation, FoveatedBlock, Foveation
from robench.models.fdt.network import FDT

# A whole model saved by torch.save names its classes under this module.
__all__ = ["FDT", "Fixation", "FoveatedBlock", "Foveation"]
