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
from robench.training.feed import Feed
from robench.training.method import METHODS

FEWEST_STEPS_TO_CHOOSE = 10


def hold_out(images: ImageSet, most: int) -> tuple[list[int], ImageSet]:
    """The indices that are left to train on, and the others' images. They are the same for every seed."""
    held = images.sample(max(1, min(most, len(images) // 10)))
    names = set(held.ids)
    return [index for index, name in enumerate(images.ids) if name not in names], held


class Hardening:
    def __init__(self, classifier: Classifier, feed: Feed, held_out: ImageSet) -> None:
        self._feed, self._adversary = feed, Adversary(classifier, feed.recipe.threat, feed.recipe.attack_steps)
        self._pixels, self._labels = feed.unaugmented(held_out), torch.from_numpy(held_out.labels).long()
        self._channels = self._pixels.shape[1]

    def versions(self, images: Tensor, targets: Tensor, number: int, seed: int, per_pass: int) -> Tensor:
        """[images, versions, ...], normalised like `images`."""
        recipe, classifier, attacked = self._feed.recipe, self._adversary.classifier, self._feed.method.attacked
        assert attacked is not None
        share = min(1.0, (number + 1) / max(1.0, recipe.eps_warmup * recipe.epochs * self._feed.steps))
        adversary = replace(self._adversary, threat=replace(recipe.threat, eps=share * recipe.threat.eps))
        mean, std = (each[: self._channels] for each in (classifier.mean, classifier.std))
        pixels = (images[:, : self._channels] * std + mean).clamp(0, 1)
        classifier.network.eval()  # or batch norm would learn from every step of the attack
        with seeded(seed, images.device):
            noise = 2 * torch.rand(len(images) * world_size(), *pixels.shape[1:], device=images.device) - 1
            parts = (each.split(per_pass) for each in (pixels, targets, noise.chunk(world_size())[rank()]))
            found = torch.cat([torch.stack([*attacked(adversary, *part)], dim=1) for part in zip(*parts, strict=True)])
        classifier.network.train()
        return classifier.normalize(found.flatten(0, 1)).unflatten(0, found.shape[:2])

    def held_out_accuracy(self, per_pass: int) -> dict[str, float]:
        """Clean, and under PGD at the full epsilon."""
        adversary = replace(self._adversary, steps=max(FEWEST_STEPS_TO_CHOOSE, self._adversary.steps))
        model, pgd, clean, robust = adversary.classifier, METHODS["pgd"].attacked, 0, 0
        assert pgd is not None
        model.network.eval()
        with seeded(0, device := model.mean.device), torch.no_grad():
            for pixels, labels in zip(
                self._pixels.split(per_pass), self._labels.to(device).split(per_pass), strict=True
            ):
                pixels = to_unit(pixels.to(device))
                (found,), right = (
                    pgd(adversary, pixels, labels, 2 * torch.rand_like(pixels) - 1),
                    model(pixels).argmax(dim=1) == labels,
                )
                clean, robust = (
                    clean + int(right.sum()),
                    robust + int((right & (model(found).argmax(dim=1) == labels)).sum()),
                )
        own = {"held_out_accuracy": 100 * clean / len(self._labels), CHOSEN_BY: 100 * robust / len(self._labels)}
        return dict(gather_from_ranks(own)[0])  # the ranks must agree on the epoch
