"""The MLP of a block: timm's, under the same weight names, but quicker on the tokens of one image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_TOKENS_FOR_TRANSPOSING = 200


class Widening(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2 and x.is_cpu and x.shape[0] <= MAX_TOKENS_FOR_TRANSPOSING:
            # A CPU's matrix product is faster with its long side first.
            return torch.addmm(self.bias.unsqueeze(1), self.weight, x.T).T
        return super().forward(x)


class Mlp(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = Widening(dim, hidden_dim), nn.Linear(hidden_dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))
