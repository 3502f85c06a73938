"""What adversarial training adds to the loop: attacked batches, and the choice of an epoch."""

from dataclasses import replace

import torch
from torch import Tensor

from robench.data.images import ImageSet
from robench.data.preprocessing import to_unit
from robench.models.classifier import Classifier
from robench.results.trainings import CHOSEN_BY
from robench.runtime.ranks import gather_from_ranks, rank, world_size
from robench.runtime.seeds import seeded
from robench.training.adversary import Adversary
from robench.training.batches import TrainingBatches
from robench.training.method import METHODS

MIN_HELD_OUT_STEPS = 10
"""The fewest steps of the PGD that chooses the epoch. A single step would miss catastrophic overfitting."""


def hold_out(images: ImageSet, most: int) -> tuple[list[int], ImageSet]:
    """Return the indices that are left to train on, and the held-out images. They are the same for every seed."""
    held = images.sample(max(1, min(most, len(images) // 10)))
    names = set(held.ids)
    return [index for index, name in enumerate(images.ids) if name not in names], held


class AdversarialTraining:
    """Attacks each training batch, and measures robust accuracy on the held-out images after each epoch."""

    def __init__(self, classifier: Classifier, loader: TrainingBatches, held_out: ImageSet) -> None:
        self._loader = loader
        self._adversary = Adversary(classifier, loader.recipe.threat, loader.recipe.attack_steps)
        self._pixels = loader.unaugmented(held_out)
        self._labels = torch.from_numpy(held_out.labels).long()
        self._channels = self._pixels.shape[1]

    def views(self, images: Tensor, targets: Tensor, number: int, seed: int, micro_batch: int) -> Tensor:
        """Return what the method trains on at step `number`: [images, views, ...], normalised like `images`."""
        recipe = self._loader.recipe
        classifier = self._adversary.classifier
        attacked = self._loader.method.attacked
        assert attacked is not None
        warmup = min(1.0, (number + 1) / max(1.0, recipe.eps_warmup * recipe.epochs * self._loader.steps))
        adversary = replace(self._adversary, threat=replace(recipe.threat, eps=warmup * recipe.threat.eps))
        mean = classifier.mean[: self._channels]
        std = classifier.std[: self._channels]
        pixels = (images[:, : self._channels] * std + mean).clamp(0, 1)
        classifier.network.eval()  # or batch norm would learn from every step of the attack
        with seeded(seed, images.device):
            # Drawn for all the ranks, so that their number changes no image's start.
            noise = 2 * torch.rand(len(images) * world_size(), *pixels.shape[1:], device=images.device) - 1
            noise = noise.chunk(world_size())[rank()]
            parts = zip(pixels.split(micro_batch), targets.split(micro_batch), noise.split(micro_batch), strict=True)
            found = torch.cat(
                [
                    torch.stack(list(attacked(adversary, own_pixels, own_targets, own_noise)), dim=1)
                    for own_pixels, own_targets, own_noise in parts
                ]
            )
        classifier.network.train()
        return classifier.normalize(found.flatten(0, 1)).unflatten(0, found.shape[:2])

    def held_out_accuracy(self, micro_batch: int) -> dict[str, float]:
        """Return the accuracy on the held-out images: clean, and under PGD at the full epsilon."""
        adversary = replace(self._adversary, steps=max(MIN_HELD_OUT_STEPS, self._adversary.steps))
        model = adversary.classifier
        device = model.mean.device
        pgd = METHODS["pgd"].attacked
        assert pgd is not None
        clean = 0
        robust = 0
        model.network.eval()
        with seeded(0, device), torch.no_grad():
            for pixels, labels in zip(
                self._pixels.split(micro_batch), self._labels.to(device).split(micro_batch), strict=True
            ):
                pixels = to_unit(pixels.to(device))
                (adversarial,) = pgd(adversary, pixels, labels, 2 * torch.rand_like(pixels) - 1)
                correct = model(pixels).argmax(dim=1) == labels
                clean += int(correct.sum())
                robust += int((correct & (model(adversarial).argmax(dim=1) == labels)).sum())
        own = {"held_out_accuracy": 100 * clean / len(self._labels), CHOSEN_BY: 100 * robust / len(self._labels)}
        return dict(gather_from_ranks(own)[0])  # the ranks must agree on the epoch
