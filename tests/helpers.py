import numpy as np
import torch


class GivenDraws:
    """Hands a corruption the random numbers that its oracle drew."""

    def __init__(self, *arrays):
        self.arrays = list(arrays)

    def uniform(self, *shape):
        values = torch.tensor(np.array(self.arrays.pop(0)), dtype=torch.float32)
        assert values.shape == shape
        return values[None]

    normal = uniform


def as_batch(picture):
    return torch.tensor(np.array(picture)).permute(2, 0, 1)[None].contiguous()


def as_array(batch):
    return batch[0].permute(1, 2, 0).numpy()


def within_one_level(first, second):
    return (np.abs(first.astype(int) - second) <= 1).mean()
