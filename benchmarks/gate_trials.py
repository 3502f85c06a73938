"""Short runs that choose how FDT's gates learn, and the learning rate. They never see the validation set.

Usage: python -m benchmarks.gate_trials DATA OUTPUT.csv
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from multiprocessing import get_context

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from robench.allocator import reuse_freed_memory
from robench.data.cache import presized
from robench.data.registry import open_data
from robench.models.attention import attend
from robench.models.fdt import FoveatedBlock
from robench.runtime import Runtime, cpu_count, seeded
from robench.training.feed import Feed
from robench.training.loop import Trainer
from robench.training.recipe import load_recipe
from robench.training.run import build_network
from robench.workspace import Workspace

EPOCHS = 3
HOLD_OUT_EVERY = 8


@dataclass(frozen=True)
class Trial:
    model: str
    budget: float | None = None
    gradient: str | None = None
    gate_gain: float | None = None
    lr: float = 7e-4


TRIALS = [
    *(
        Trial("fdt-nano", budget, gradient, gain)
        for gradient, gain in (("bounded", 6), ("blend", 6), ("blend", 1))
        for budget in (0.2, 0.5)
    ),
    Trial("fdt-nano", 0.5, "blend", 6, lr=1.4e-3),
    Trial("deit-nano"),
    Trial("deit-nano", lr=1.4e-3),
]


class BoundedBlock(FoveatedBlock):
    """A gate also learns what its token is worth to the others, as a key.

    In DynamicViT's mask that gradient has the factor exp(score) / Z, which nothing bounds for a closed gate.
    Here it is the share of attention that the key would get if it were open.
    """

    def dense(self, x: Tensor, levels: list[Tensor], gates: Tensor) -> Tensor:
        gates = F.pad(gates, (1, 0), value=1.0)
        qkv, keys = self.merge(levels), gates.detach() > 0.5
        attended = attend(qkv, keys)
        with torch.no_grad():
            q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
            scores, is_open = q @ k.mT * q.shape[-1] ** -0.5, keys[:, None, None, :]
            scores = scores - scores.masked_fill(~is_open, -torch.inf).logsumexp(dim=-1, keepdim=True)
            shares = torch.where(is_open, scores.exp(), scores.sigmoid())
            heads = attended.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
        pull = shares * (gates - gates.detach())[:, None, None, :]  # zero, but with a gradient
        attended = attended + (pull @ v - pull.sum(dim=-1, keepdim=True) * heads).transpose(1, 2).flatten(2)
        y = x + self.drop_path(self.proj(attended))
        y = y + self.drop_path(self.mlp(self.norm2(y)))
        return torch.lerp(x, y, gates.unsqueeze(-1))


def run(data: str, trial: Trial) -> dict[str, object]:
    torch.set_num_threads(1)
    reuse_freed_memory()
    workspace = Workspace.at(None)
    recipe = load_recipe(workspace, "imagenette", trial.model, data, EPOCHS)
    recipe = recipe.model_copy(update={"lr": trial.lr, "gate_gain": trial.gate_gain or 1})
    images = presized(open_data(data, workspace).split("train"), recipe.presize, workspace.datasets / "cache", 0)
    held_out = range(0, len(images), HOLD_OUT_EVERY)
    kept = [index for index in range(len(images)) if index not in held_out]
    with seeded(0, torch.device("cpu")):
        network, _, _, preprocessing = build_network(trial.model, recipe, len(images.classes))
    if trial.gradient == "bounded":
        for block in network.get_submodule("blocks").children():
            block.__class__ = BoundedBlock
    feed = Feed(images.take(kept), recipe, preprocessing, seed=0, tinted=False)
    trainer = Trainer(network, feed, trial.budget, Runtime.choose(workers=0))
    losses = [trainer.train_epoch(epoch, lambda: None)["loss"] for epoch in range(EPOCHS)]
    measured = trainer.validate(images.take(list(held_out)))
    row = asdict(trial) | {
        "train_loss": losses[-1],
        "held_out_images": len(held_out),
        "held_out_accuracy": measured["val_accuracy"],
        "held_out_fixation": measured.get("val_fixation"),
    }
    print(row, flush=True)
    return row


if __name__ == "__main__":
    with ProcessPoolExecutor(cpu_count(), get_context("spawn")) as pool:
        rows = list(pool.map(partial(run, sys.argv[1]), TRIALS))
    pd.DataFrame(rows).to_csv(sys.argv[2], index=False, float_format="%.4g")
