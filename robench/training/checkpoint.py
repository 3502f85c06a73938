"""Saving and loading the state from which an interrupted run resumes."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from robench.models import weights
from robench.results.trainings import Metrics, RunDescription, describe_weights


def save_checkpoint(
    path: Path,
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    best: dict[str, torch.Tensor],
    description: RunDescription,
) -> None:
    """Save the network, the optimizer and the `best` epoch's weights in one safetensors file.

    No random state is needed, because every step derives its own seeds.
    """
    tensors = {f"model/{name}": value for name, value in network.state_dict().items()}
    tensors |= {f"best/{name}": value for name, value in best.items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{key}": value for key, value in state.items()}
    weights.save(path, tensors, replace(description, optimizer="adamw", scaler=scaler.state_dict()))


def load_checkpoint(
    path: Path,
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
    best: dict[str, torch.Tensor],
) -> list[Metrics]:
    """Restore the state, and return the metrics of the finished epochs."""
    description, model = describe_weights(path), {}
    assert description is not None
    state: dict[int, dict[str, torch.Tensor]] = {}
    for name, value in weights.read(path).items():
        part, _, key = name.partition("/")
        if part == "model":
            model[key] = value
        elif part == "best":
            best[key] = value
        else:
            index, _, key = key.partition("/")
            state.setdefault(int(index), {})[key] = value
    weights.load_into(network, model, path)
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    if description.scaler:
        scaler.load_state_dict(dict(description.scaler))
    return list(description.metrics)
