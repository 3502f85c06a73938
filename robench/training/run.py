"""One training run, from its settings to its stored weights."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from robench.core.errors import RobenchError, some
from robench.core.files import exclusively, write_text
from robench.core.keywords import checked_keywords, whole_number
from robench.core.progress import progress
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import METHOD_TITLES
from robench.data.arrays import RawImages
from robench.data.cache import presized
from robench.data.images import ImageSet
from robench.data.named_sets import open_data
from robench.models import weights
from robench.models.identity import network_digest
from robench.models.runs import CHECKPOINT_FILE, stored_size
from robench.results.provenance import provenance
from robench.results.trainings import (
    CHOSEN_BY,
    WEIGHTS_FILE,
    Metrics,
    RunDescription,
    Training,
    describe_weights,
    kept_epoch,
    run_folder,
    save_training,
)
from robench.runtime.devices import Runtime, made_current
from robench.runtime.memory import explaining_out_of_memory
from robench.runtime.ranks import gather_from_ranks, rank
from robench.runtime.seeds import seeded
from robench.training.checkpoint import load_checkpoint, save_checkpoint
from robench.training.feed import Feed
from robench.training.hardening import hold_out
from robench.training.initialization import initialize, read_initial
from robench.training.loop import Trainer
from robench.training.network import build_network
from robench.training.own_network import as_stored, build_own
from robench.training.request import Request

log = logging.getLogger(__name__)

# Two commands mean the same run when they agree on these, and on the recipe.
DEFINING_KEYS = ("architecture", "code", "init", "classes", "images")


def train(
    model: str,
    data: PathLike | None = None,
    *,
    budget: float | None = None,
    seed: int = 0,
    tinted: bool = False,
    epochs: int | None = None,
    recipe: PathLike | None = None,
    adversarial: str | None = None,
    eps: float | str | None = None,
    attack_steps: int | None = None,
    augmix: bool = False,
    tint_strength: float | None = None,
    name: str | None = None,
    init: PathLike | None = None,
    overwrite: bool = False,
    skip_unreadable: bool = False,
    tensorboard: bool = False,
    compile: bool = False,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    precision: str | None = None,
    workers: int | None = None,
    shard: bool = True,
    root: PathLike | None = None,
) -> Path:
    """Train a zoo model, a timm architecture or a file.py:factory, or go on with it. Returns its weights' path.

    `adversarial` is "pgd" or "trades". That, or `augmix`, becomes the end of the model's name.
    `batch_size` is the number of images per forward pass; the recipe's batch is reached by accumulation.
    Under torchrun every rank makes this call, unless `shard` is False.
    """
    workspace, seed = Workspace.at(root), whole_number("seed", seed, 0, 2**63 - 1)
    given = checked_keywords({"batch_size": batch_size, "workers": workers, "budget": budget, "tinted": tinted})
    batch_size, workers = given.get("batch_size"), given.get("workers")
    dataset = open_data(data, workspace)
    if tint_strength is not None and (not tinted or dataset.tinted):
        raise RobenchError("`tint_strength=` needs `tinted=True`, and images that are not tinted already.")
    images = dataset.split("train")
    run, settings, factory = Request(
        *(model, budget, tinted or dataset.tinted, seed, recipe, epochs, name),
        *(adversarial, eps, attack_steps, augmix, tint_strength),
    ).resolve(workspace, dataset.name, dataset.default_recipe())
    folder = run_folder(workspace, dataset.name, run)
    runtime = Runtime.choose(device, precision, workers, training=True, shard=shard)
    validation = dataset.split("val") if "val" in dataset.splits else None
    if validation and validation.classes != images.classes:  # arrays list only the classes that occur
        if absent := [name for name in validation.classes if name not in images.classes]:
            raise RobenchError(f"The training split of {dataset.name} lacks the class {some(absent)}.")
        places = np.array([images.classes.index(name) for name in validation.classes])
        validation = replace(validation, labels=places[validation.labels], classes=images.classes)
    if skip_unreadable:
        images, validation = images.without_unreadable(), validation and validation.without_unreadable()
    input_size = images.common_size if isinstance(images.reader, RawImages) else None  # arrays are the finished input
    initial = read_initial(str(init)) if init else None
    with seeded(seed, torch.device("cpu")):
        if factory:
            network, arguments, preprocessing = build_own(factory, settings, images, input_size)
            architecture = as_stored(factory, workspace, folder)
        else:
            network, architecture, arguments, preprocessing = build_network(
                run.model, settings, len(images.classes), input_size
            )
    description = RunDescription(
        data=dataset.name,
        run=run,
        metrics=[],
        architecture=architecture,
        arguments=arguments,
        preprocessing=preprocessing.as_dict(),
        classes=list(images.classes),
        images=images.listing_digest,
        skipped=images.skipped,
        recipe=settings.model_dump(),
        init=weights.tensor_digest(initial) if initial else None,
        precision=runtime.precision,
        provenance=provenance(runtime.device_name).shareable(workspace.places()),
        code=network_digest(network) if factory else None,
    )
    if initial:
        initialize(network, initial, str(init))

    final, checkpoint = folder / WEIGHTS_FILE, folder / CHECKPOINT_FILE
    with explaining_out_of_memory(), made_current(runtime.device), ExitStack() as cleanup:
        if runtime.precision in ("fp32", "tf32"):
            cleanup.enter_context(runtime.arithmetic())
        if rank() == 0:
            cleanup.enter_context(exclusively(folder, f"Another process is training {run}. Wait for it to end."))
        # An unfinished run beside finished weights is an overwrite that was asked for and interrupted.
        resume = checkpoint.exists() and _is_same_run(checkpoint, description, images, overwrite)
        if not resume and not overwrite and final.exists() and _is_same_run(final, description, images, overwrite):
            log.info("%s is already trained on %s. `overwrite=True` trains it again.", run, dataset.name)
            if rank() == 0 and (stored := describe_weights(final)):  # they may have been copied from elsewhere
                save_training(workspace.results, Training(dataset.name, run, stored.metrics))
            return final
        gather_from_ranks(None)  # every process has decided before any writes
        earlier = describe_weights(checkpoint) if resume else None
        description = replace(description, stamp=images.stamp, content=(earlier and earlier.content) or images.digest)
        kept, held_out = hold_out(images, settings.held_out) if settings.adversarial else (None, None)
        if settings.presize:
            images = presized(images, settings.presize, workspace.cache, runtime.workers)
        images = images.take(kept) if kept else images
        if resume and not factory:
            size = stored_size(run.model, weights.read(checkpoint))
            with seeded(seed, torch.device("cpu")):
                network = build_network(run.model, settings, len(images.classes), input_size, **size)[0]
        feed = Feed(images, settings, preprocessing, seed, tinted and not dataset.tinted)
        trainer = Trainer(network, feed, run.budget, runtime, batch_size, compile, held_out)
        best: dict[str, torch.Tensor] = {}
        state = (network, trainer.optimizer, trainer.objective.scaler, best)
        metrics = load_checkpoint(checkpoint, *state) if resume else []
        board = cleanup.enter_context(_tensorboard(folder, len(metrics))) if tensorboard and rank() == 0 else None
        log.info(
            "Training %s on %s: %d images, %dx%d px, epochs %d to %d, on %s in %s.",
            *(run, dataset.name, len(images), *preprocessing.size, len(metrics) + 1, settings.epochs),
            *(runtime.device_name, runtime.precision),
        )
        if held_out:
            log.info("%s at %s, with %d steps.", METHOD_TITLES[settings.method], settings.threat, settings.attack_steps)
        batches = cleanup.enter_context(closing(feed.batches(len(metrics), runtime)))
        with progress(settings.epochs * feed.steps, str(run), "step", len(metrics) * feed.steps) as bar:
            for epoch in range(len(metrics), settings.epochs):
                trained = trainer.train_epoch(epoch, batches, bar.update)
                trained |= trainer.hardening.held_out_accuracy(trainer.per_pass) if trainer.hardening else {}
                metrics.append(trained | (trainer.validate(validation) if validation else {}))
                if held_out and kept_epoch(metrics) == len(metrics):
                    best |= {key: value.to("cpu", copy=True) for key, value in network.state_dict().items()}
                if rank() == 0:
                    save_checkpoint(checkpoint, *state, replace(description, metrics=metrics))
                    _report_epoch(folder, metrics, settings.epochs, board)
        if held_out:
            log.info(
                "Keeping epoch %d, the most robust on %d held-out training images.", kept_epoch(metrics), len(held_out)
            )
        if rank() == 0:
            save_training(workspace.results, Training(dataset.name, run, metrics))
            weights.save(final, best or network.state_dict(), replace(description, metrics=metrics))
            checkpoint.unlink()
        gather_from_ranks(None)
    return final


def _is_same_run(path: Path, wanted: RunDescription, images: ImageSet, overwrite: bool) -> bool:
    """Whether `path` holds the run described. Anything else there is an error, unless it may be overwritten."""
    try:
        weights.read(path)
        if (stored := describe_weights(path)) is None:
            raise RobenchError(f"{path} was not written by robench.")
    except RobenchError as error:
        if overwrite:
            return False
        raise RobenchError(f"{error}\n`overwrite=True` starts this run afresh.") from error
    changed = [key for key in DEFINING_KEYS if getattr(stored, key) != getattr(wanted, key)]
    if not changed and stored.content and stored.stamp != images.stamp and stored.content != images.digest:
        changed.append("the content of the images")
    differing = [key for key in {**wanted.recipe, **stored.recipe} if stored.recipe.get(key) != wanted.recipe.get(key)]
    changed += [f"{key} (was {stored.recipe.get(key, 'unset')})" for key in differing]
    if changed and not overwrite:
        raise RobenchError(
            f"{path.parent} holds this run with other settings: {some(changed)}.\n"
            "Pass `overwrite=True` to replace it, or use another `seed=` or `root=`."
        )
    return not changed


def _tensorboard(folder: Path, finished_epochs: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise RobenchError("`tensorboard=True` needs the tensorboard package: pip install tensorboard") from error
    return SummaryWriter(str(folder / "tensorboard"), purge_step=finished_epochs + 1)


def _report_epoch(folder: Path, metrics: Sequence[Metrics], epochs: int, board: Any) -> None:
    write_text(folder / "metrics.csv", pd.DataFrame(metrics).to_csv(index=False, float_format="%.6g"))
    last = metrics[-1]
    shown = ("loss", "train_accuracy", CHOSEN_BY, "val_accuracy", "val_fixation")
    log.info(
        "epoch %d/%d  %s", last["epoch"], epochs, "  ".join(f"{key} {last[key]:.2f}" for key in shown if key in last)
    )
    if board:
        for key, value in last.items():
            board.add_scalar(key, value, last["epoch"])
