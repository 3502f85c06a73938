"""A small MNIST network, as a factory for `robench train`.

Trained with `--adversarial pgd --eps 0.1 --epochs 4`, it has a clean accuracy of 99.0%, and `robench audit --eps 0.1
--limit 200` leaves it 96.5% (95% interval 93.0 to 98.3) with no flag.
"""

from torch import nn


def build(num_classes: int = 10) -> nn.Module:
    """Two strided convolutions and two linear layers, as in Wong and Kolter (2018)."""
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 100),
        nn.ReLU(),
        nn.Linear(100, num_classes),
    )
