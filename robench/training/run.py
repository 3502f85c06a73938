"""`robench.train`: one training run, from its settings to its stored weights."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from robench.core.commands import Call
from robench.core.errors import RobenchError, some
from robench.core.files import exclusively, write_text
from robench.core.keywords import checked_keywords, whole_number
from robench.core.model_spec import find_saved
from robench.core.progress import progress
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName, method_title, with_method
from robench.data.batches import presized
from robench.data.dataset import DataSet
from robench.data.images import ImageSet
from robench.data.layouts.arrays import ArrayReader
from robench.data.named_sets import open_data
from robench.data.preprocessing import to_unit
from robench.models import weights
from robench.models.model import network_digest
from robench.models.runs import CHECKPOINT_FILE, is_same_run, stored_size
from robench.results.provenance import portable, provenance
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
from robench.training.batches import TrainingBatches
from robench.training.loop import Trainer, load_checkpoint, save_checkpoint
from robench.training.methods import METHODS
from robench.training.networks import (
    as_stored,
    build_network,
    build_own,
    checked_budget,
    identify,
    initialize,
    read_initial,
)
from robench.training.objective import calls_attack
from robench.training.probe import ProbeRequest, earlier_probe, train_probe
from robench.training.recipe import Recipe, chosen_method, load_recipe, with_choices

log = logging.getLogger(__name__)


TRIAL_IMAGES = 8


@dataclass(frozen=True)
class Request:
    """The arguments of `train` that define a run. Studies use it to plan runs without starting them."""

    model: str
    budget: float | None = None
    tinted: bool = False
    seed: int = 0
    recipe: PathLike | None = None
    epochs: int | None = None
    name: str | None = None
    method: str | None = None
    adversarial: str | None = None
    eps: float | str | None = None
    attack_steps: int | None = None
    augmix: bool = False
    noise: float | None = None
    tint_strength: float | None = None

    def resolve(
        self, workspace: Workspace, data: str, default_recipe: str | None = None
    ) -> tuple[RunName, Recipe, str | None]:
        """Return the run's name, its recipe and, for a user's own network, its factory."""
        plain, named, factory = identify(self.model, self.name, workspace)
        method = chosen_method(named, self.method, self.adversarial, self.augmix, self.noise)
        budget = checked_budget(plain, self.budget, bool(factory))
        recipe = load_recipe(workspace, self.recipe, plain, data, self.epochs, default_recipe)
        recipe = with_choices(
            recipe, method, self.eps, attack_steps=self.attack_steps, tint_strength=self.tint_strength
        )
        run = RunName(with_method(plain, recipe.method_suffix), budget, self.tinted, self.seed)
        if find_saved(workspace, run.model):
            raise RobenchError(f"'{run.model}' names a saved model. Remove that first: robench models rm {run.model}")
        return run, recipe, factory


def train(
    model: str,
    data: PathLike | None = None,
    *,
    probe: bool = False,
    budget: float | None = None,
    seed: int = 0,
    tinted: bool = False,
    epochs: int | None = None,
    recipe: PathLike | None = None,
    method: str | None = None,
    adversarial: str | None = None,
    eps: float | str | None = None,
    attack_steps: int | None = None,
    augmix: bool = False,
    noise: float | None = None,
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
    """Train a model, or resume its training, and store it in the workspace as a run.

    A finished run is not trained again. Measurements find it by its name, such as "fdt-s-b0.5-seed0", or by a part of
    it, such as "fdt-s". Under torchrun, every rank makes this call.

    Args:
        model: A zoo name such as "deit-s" or "fdt-s", a timm architecture, or your own network as "file.py:factory".
            With `probe`, a pretrained backbone: "timm/NAME", "hf/ORG/NAME" or "open_clip/ORG/NAME".
        data: A registered name or a path, with a training split. The default is the workspace's current data set.
        probe: Whether to fit only a linear head, on the features of the frozen backbone. "-probe" is appended to the
            backbone's name.
        budget: For FDT, the share of image tokens that each block should process. The default is 0.5.
        seed: Seeds the initial weights, the order of the images and their augmentation.
        tinted: Whether to add a colour that depends on the class to each training image, for the shortcut test.
        epochs: Overrides the recipe's number of epochs. The warm-up is scaled in proportion.
        recipe: The settings: a name in model_zoo/recipes, a TOML file, or the name of an earlier run. The default
            suits the data and the model.
        method: "pgd", "trades", "augmix", or a name given to `robench.register_training_method`. It is appended to the
            model's name.
        adversarial: "pgd" or "trades", to train on attacked images. It is appended to the model's name.
        eps: The bound of that attack, as a number or as in "8/255". The default is 4/255.
        attack_steps: The steps of that attack. The default is 10.
        augmix: Whether to train with AugMix. "-augmix" is appended to the model's name.
        noise: The standard deviation of Gaussian noise to add to the pixels, which run from 0 to 1. It prepares a
            model for `robench.certify` with the same `sigma`, and is appended to its name, as in "-noise0.25".
        tint_strength: Scales the tint, from above 0 to 3. The default is 1.
        name: The name of the runs of a factory or a probe. The default for a factory is "file-factory".
        init: The weights to start from: a checkpoint, the folder of a run, or "timm/NAME". For a probe, a checkpoint
            of its backbone.
        overwrite: Whether to replace an existing run of this name.
        skip_unreadable: Whether to leave out images that cannot be decoded, and not stop at them.
        tensorboard: Whether to also log each epoch for TensorBoard, in the run's folder.
        compile: Whether to train through `torch.compile`.
        device: Such as "cpu" or "cuda:1". The default is a GPU if there is one.
        batch_size: The most images in one forward pass. The recipe's batch size is reached by accumulating gradients.
        precision: "fp32", "tf32", "bf16" or "fp16". The default is mixed precision on a CUDA GPU, and else "fp32".
        workers: The number of processes that load images.
        shard: Whether the ranks of torchrun share the work. With False, this process trains alone.
        root: The workspace. The default is $ROBENCH_ROOT, or else the current folder.

    Returns:
        The path of the run's weights. Its folder also holds metrics.csv, with one row for each epoch.

    Raises:
        RobenchError: If a setting cannot be meant, or a run of this name exists with other settings.

    Example:
        >>> import numpy as np
        >>> import robench
        >>> images = np.random.default_rng(0).integers(0, 256, (16, 16, 16, 3), dtype=np.uint8)
        >>> np.savez("toy.npz", train_images=images, train_labels=np.arange(16) % 2)
        >>> robench.train("deit-nano", "toy.npz", epochs=1).as_posix()
        'model_zoo/runs/toy/deit-nano-seed0/model.safetensors'
    """
    workspace = Workspace.at(root)
    seed = whole_number("seed", seed, 0, 2**63 - 1)
    given = checked_keywords({"batch_size": batch_size, "workers": workers, "budget": budget, "tinted": tinted})
    dataset = open_data(data, workspace)
    if tint_strength is not None and (not tinted or dataset.tinted):
        raise RobenchError("`tint_strength=` needs `tinted=True`, and images that are not tinted already.")
    images = dataset.split("train")
    if probe not in (True, False):
        raise RobenchError(f"`probe=` is True or False, and not {probe!r}.")
    if probe or earlier_probe(model, workspace):
        of_a_whole_network = {
            **{"budget": budget, "method": method, "adversarial": adversarial, "eps": eps, "augmix": augmix},
            **{"attack_steps": attack_steps, "noise": noise, "tensorboard": tensorboard, "compile": compile},
        }
        if unfit := [key for key, value in of_a_whole_network.items() if value is not None and value is not False]:
            raise RobenchError(f"A probe is fitted to features that are computed once, so `{unfit[0]}=` cannot apply.")
        return train_probe(
            ProbeRequest(model, init, name, seed, tinted, tint_strength, recipe, epochs, skip_unreadable),
            dataset,
            workspace,
            Runtime.choose(device, precision, given.get("workers"), shard=shard),
            given.get("batch_size"),
            overwrite,
        )
    request = Request(
        model=model,
        budget=budget,
        tinted=tinted or dataset.tinted,
        seed=seed,
        recipe=recipe,
        epochs=epochs,
        name=name,
        method=method,
        adversarial=adversarial,
        eps=eps,
        attack_steps=attack_steps,
        augmix=augmix,
        noise=noise,
        tint_strength=tint_strength,
    )
    run, settings, factory = request.resolve(workspace, dataset.name, dataset.default_recipe())
    folder = run_folder(workspace, dataset.name, run)
    runtime = Runtime.choose(device, precision, given.get("workers"), training=True, shard=shard)
    validation = _validation_split(dataset, images.classes)
    if skip_unreadable:
        images = images.without_unreadable()
        validation = validation and validation.without_unreadable()

    input_size = images.common_size if isinstance(images.reader, ArrayReader) else None  # arrays are the finished input
    plain = run.model.removesuffix(f"-{settings.method_suffix}") if settings.method_name else run.model
    initial = read_initial(str(init)) if init else None
    with seeded(seed, torch.device("cpu")):
        if factory:
            network, arguments, preprocessing = build_own(factory, settings, images, input_size)
            architecture = as_stored(factory, workspace, folder)
        else:
            network, architecture, arguments, preprocessing = build_network(
                plain, settings, len(images.classes), input_size
            )
    code = network_digest(network) if factory else None
    if initial:
        initialize(network, initial, str(init))
    if settings.method:
        settings = _with_its_attack(
            request, network, TrainingBatches(images, settings, preprocessing, seed, False), runtime
        )
    asked = {**vars(request), "seed": seed or None, "recipe": settings.model_dump(), "data": dataset.argument or data}
    call = Call.of("train", asked.pop("model"), **asked, init=init, precision=precision, batch_size=batch_size)
    if settings.method:
        plugin = METHODS[settings.method].plugin
        call = call.given(plugin=[plugin]) if plugin else replace(call, obstacle="its loss was defined in Python.")
    description = RunDescription(
        request=portable(call.given(skip_unreadable=skip_unreadable), workspace.places()),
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
        code=code,
    )

    final = folder / WEIGHTS_FILE
    checkpoint = folder / CHECKPOINT_FILE
    with explaining_out_of_memory(), made_current(runtime.device), ExitStack() as cleanup:
        if runtime.precision in ("fp32", "tf32"):
            cleanup.enter_context(runtime.arithmetic())
        if rank() == 0:
            cleanup.enter_context(exclusively(folder, f"Another process is training {run}. Wait for it to end."))
        # An unfinished run beside finished weights is an overwrite that was asked for and interrupted.
        resume = checkpoint.exists() and is_same_run(checkpoint, description, images, overwrite)
        if not resume and not overwrite and final.exists() and is_same_run(final, description, images, overwrite):
            log.info("%s is already trained on %s. `overwrite=True` trains it again.", run, dataset.name)
            if rank() == 0 and (stored := describe_weights(final)):  # they may have been copied from elsewhere
                save_training(workspace.results, Training(dataset.name, run, stored.metrics, request=stored.request))
            return final
        gather_from_ranks(None)  # every process has decided before any writes

        earlier = describe_weights(checkpoint) if resume else None
        description = replace(description, stamp=images.stamp, content=(earlier and earlier.content) or images.digest)
        kept, held_out = _hold_out(images, settings.held_out) if settings.eps else (None, None)
        if settings.presize:
            images = presized(images, settings.presize, workspace.cache, runtime.workers)
        images = images.take(kept) if kept else images
        if resume and not factory:
            size = stored_size(plain, weights.read(checkpoint))
            with seeded(seed, torch.device("cpu")):
                network = build_network(plain, settings, len(images.classes), input_size, **size)[0]
        loader = TrainingBatches(images, settings, preprocessing, seed, tinted and not dataset.tinted)
        trainer = Trainer(network, loader, run.budget, runtime, given.get("batch_size"), compile, held_out)
        metrics, kept_weights = _train_epochs(
            trainer, description, validation, folder, resume=resume, tensorboard=tensorboard
        )
        if held_out:
            log.info(
                "Keeping epoch %d, the most robust on %d held-out training images.", kept_epoch(metrics), len(held_out)
            )
        if rank() == 0:
            save_training(workspace.results, Training(dataset.name, run, metrics, request=description.request))
            weights.save(final, kept_weights, replace(description, metrics=metrics))
            checkpoint.unlink()
        gather_from_ranks(None)
    return final


def _with_its_attack(request: Request, network: nn.Module, loader: TrainingBatches, runtime: Runtime) -> Recipe:
    """Try a user's loss on a few images. Return the recipe, with an eps if the loss attacks them."""
    recipe = loader.recipe
    few = loader.images.take(loader.images.spread(TRIAL_IMAGES))
    pixels = to_unit(loader.unaugmented(few)).to(runtime.device)
    labels = loader.targets(torch.from_numpy(few.labels).long()).to(runtime.device)
    loss = METHODS[recipe.method].loss(recipe)
    try:
        with made_current(runtime.device):
            attacks = calls_attack(network, loader.preprocessing, runtime, loss, pixels, labels)
    except RobenchError as error:
        if labels.ndim == 1 or not error.__cause__:
            raise
        raise RobenchError(
            f"{' '.join(error.message.splitlines())}\nIt got its labels as probabilities. For class indices, set the "
            "recipe's label_smoothing, mixup and cutmix to 0."
        ) from error
    if attacks or recipe.eps:
        return recipe.model_copy(update={"eps": recipe.threat.eps})
    if request.attack_steps:
        raise RobenchError(f"The loss '{recipe.method}' does not call `attack`, so `attack_steps=` cannot apply.")
    return recipe


def _hold_out(images: ImageSet, most: int) -> tuple[list[int], ImageSet]:
    """Return the indices that are left to train on, and the held-out images. They are the same for every seed."""
    held = images.sample(max(1, min(most, len(images) // 10)))
    names = set(held.ids)
    return [index for index, name in enumerate(images.ids) if name not in names], held


def _validation_split(dataset: DataSet, classes: tuple[str, ...]) -> ImageSet | None:
    """The validation images with labels that index the training `classes`, or None if the data has no such split."""
    if "val" not in dataset.splits:
        return None
    validation = dataset.split("val")
    if validation.classes == classes:
        return validation
    # Each split of an array lists only the classes that occur in it.
    if absent := [name for name in validation.classes if name not in classes]:
        raise RobenchError(f"The training split of {dataset.name} lacks the class {some(absent)}.")
    training_label = np.array([classes.index(name) for name in validation.classes])
    return replace(validation, labels=training_label[validation.labels], classes=classes)


def _train_epochs(
    trainer: Trainer,
    description: RunDescription,
    validation: ImageSet | None,
    folder: Path,
    *,
    resume: bool,
    tensorboard: bool,
) -> tuple[list[Metrics], dict[str, torch.Tensor]]:
    """Run the remaining epochs, with a checkpoint after each. Returns all epochs' metrics and the weights to keep."""
    network = trainer.network
    loader = trainer.loader
    recipe = loader.recipe
    checkpoint = folder / CHECKPOINT_FILE
    most_robust: dict[str, torch.Tensor] = {}  # stays empty unless the training is adversarial
    metrics: list[Metrics] = []
    if resume:
        metrics = load_checkpoint(checkpoint, network, trainer.optimizer, trainer.objective.scaler, most_robust)
    first_epoch = len(metrics)

    with ExitStack() as cleanup:
        board = cleanup.enter_context(_tensorboard(folder, first_epoch)) if tensorboard and rank() == 0 else None
        _log_start(trainer, description, first_epoch)
        batches = cleanup.enter_context(closing(loader.iterate(first_epoch, trainer.runtime)))
        steps = recipe.epochs * loader.steps
        bar = cleanup.enter_context(progress(steps, str(description.run), "step", first_epoch * loader.steps))
        for epoch in range(first_epoch, recipe.epochs):
            epoch_metrics = trainer.train_epoch(epoch, batches, bar.update)
            if trainer.held_out:
                epoch_metrics |= trainer.held_out_accuracy()
            if validation:
                epoch_metrics |= trainer.validate(validation)
            metrics.append(epoch_metrics)
            if trainer.held_out and kept_epoch(metrics) == len(metrics):
                most_robust |= {key: value.to("cpu", copy=True) for key, value in network.state_dict().items()}
            if rank() == 0:
                so_far = replace(description, metrics=metrics)
                save_checkpoint(checkpoint, network, trainer.optimizer, trainer.objective.scaler, most_robust, so_far)
                _report_epoch(folder, metrics, recipe.epochs, board)
    return metrics, most_robust or network.state_dict()


def _log_start(trainer: Trainer, description: RunDescription, first_epoch: int) -> None:
    recipe = trainer.loader.recipe
    height, width = trainer.loader.preprocessing.size
    log.info(
        f"Training {description.run} on {description.data}: {len(trainer.loader.images)} images, {height}x{width} px, "
        f"epochs {first_epoch + 1} to {recipe.epochs}, on {trainer.runtime.device_name} in {trainer.runtime.precision}."
    )
    if trainer.held_out:
        title = method_title(description.recipe)
        log.info("Adversarial training with %s at %s, with %d steps.", title, recipe.threat, recipe.attack_steps)


def _tensorboard(folder: Path, finished_epochs: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise RobenchError("`tensorboard=True` needs the tensorboard package: pip install tensorboard") from error
    return SummaryWriter(str(folder / "tensorboard"), purge_step=finished_epochs + 1)


def _report_epoch(folder: Path, metrics: Sequence[Metrics], epochs: int, board: Any) -> None:
    """Write metrics.csv, log the last epoch, and add it to TensorBoard's `board` if there is one."""
    write_text(folder / "metrics.csv", pd.DataFrame(metrics).to_csv(index=False, float_format="%.6g"))
    last = metrics[-1]
    shown = ("loss", "train_accuracy", CHOSEN_BY, "val_accuracy", "val_fixation")
    log.info(
        "epoch %d/%d  %s", last["epoch"], epochs, "  ".join(f"{key} {last[key]:.2f}" for key in shown if key in last)
    )
    if board:
        for key, value in last.items():
            board.add_scalar(key, value, last["epoch"])
