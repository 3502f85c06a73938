"""Random search on the model's scores, with an image's proposals side by side in a batch.

It proposes as the Square attack (Andriushchenko et al., 2020) and Sparse-RS (Croce et al., 2022) do. They make one
query at a time, and so thousands of calls in a row.
"""

import math

import torch
from torch import Tensor

from robench.attacks.attacked_model import SearchModel, is_misclassified, margin, per_image
from robench.core.threat import Threat

PROPOSALS = 8  # for each image and call
# Of a perturbation, how much a proposal draws anew. Each takes a share between these on a log scale.
SMALLEST_SHARE = 0.002
LARGEST_SHARE = 0.1
LARGEST_SHARE_IF_FLAT = 1.0  # for an image whose scores have not moved yet, as those of a model that gives only labels


FIRST_ROUNDS = 8
FIRST_REVIEW = 0.1  # of the rounds, before which it gives up on no image
PACE_ALLOWED = 2  # times its pace over the second half of the rounds so far
LUCK_ALLOWED = 0.2  # of all that it has taken off the margin, over all rounds, since progress comes in bursts


@torch.no_grad()
def random_search(
    model: SearchModel,
    threat: Threat,
    images: Tensor,
    labels: Tensor,
    starts: Tensor,
    queries: int,
    *,
    gives_up: bool = False,
    least_gain: float = 0,
) -> Tensor:
    """Return the version of each image with the smallest margin that it finds from `starts`.

    In each round an image gets a few of its `queries`, and moves to the best. One of them joins all that helped in
    the round before, so that little is lost by making them side by side.

    With `gives_up`, it leaves an image that even twice its recent pace would not misclassify. It ends early if its
    first rounds have taken less than the share `least_gain` off every image's clean margin, as on most sound models,
    but goes on with an image that has less than that left.
    """
    found = starts.clone()
    active = torch.arange(len(images), device=images.device)
    points = starts
    joined = threat.kind.random_point(images, threat.eps)
    margins = margin(model.logits(starts), labels).nan_to_num(torch.inf)
    has_moved = torch.zeros_like(labels, dtype=torch.bool)
    rounds = math.ceil(queries / PROPOSALS)
    history = margins.repeat(rounds + 1, 1)
    for done in range(1, rounds + 1):
        count = len(active)
        largest = torch.where(has_moved, LARGEST_SHARE, LARGEST_SHARE_IF_FLAT)
        neighbours = _neighbours(threat, points, images[active], largest, PROPOSALS - 1)
        candidates = torch.cat([joined[None], neighbours])
        logits = model.logits(candidates.flatten(0, 1)).view(PROPOSALS, count, -1)
        new_margins = margin(logits.flatten(0, 1), labels[active].repeat(PROPOSALS)).view(PROPOSALS, count)
        new_margins = new_margins.nan_to_num(torch.inf)
        has_moved |= (new_margins != margins).any(dim=0)

        helped = (new_margins < margins)[:, :, None, None, None]
        joined = threat.project(points + ((candidates - points) * helped).sum(dim=0), images[active])
        smallest, best = new_margins.min(dim=0)
        rows = torch.arange(count, device=images.device)
        points = torch.where(per_image(smallest <= margins), candidates[best, rows], points)
        margins = torch.minimum(margins, smallest)
        found[active] = points

        goes_on = ~is_misclassified(logits[best, rows], labels[active])
        history[done, active] = margins
        taken_off = history[0, active] - margins
        if gives_up and done >= FIRST_REVIEW * rounds:
            pace = (history[done // 2, active] - margins) / (done - done // 2)
            goes_on &= ~has_moved | (most_still_to_gain(pace, taken_off, done, rounds) >= margins)
        if least_gain and done == FIRST_ROUNDS and count == len(images):
            little = least_gain * margin(model.logits(images), labels)
            goes_on &= (~has_moved | (taken_off > little)).any() | (margins < little)
        left = goes_on.nonzero()[:, 0]
        if not len(left):
            break
        if len(left) < count:
            active, points, joined = active[left], points[left], joined[left]
            margins, has_moved = margins[left], has_moved[left]
    return found


def most_still_to_gain(pace: Tensor, taken_off: Tensor, done: int, budget: int) -> Tensor:
    """Return what a search could yet take off each margin, if it did far better than its recent `pace` a step."""
    return (PACE_ALLOWED * pace + LUCK_ALLOWED * taken_off / budget) * (budget - done)


def _neighbours(threat: Threat, points: Tensor, images: Tensor, largest_shares: Tensor, count: int) -> Tensor:
    """Return [count, N, C, H, W]."""
    spans = largest_shares.log().repeat(count) - math.log(SMALLEST_SHARE)
    shares = SMALLEST_SHARE * (spans * torch.rand_like(spans)).exp()
    copies = (count, 1, 1, 1)
    neighbours = threat.kind.random_neighbour(
        points.repeat(copies), images.repeat(copies), threat.eps, per_image(shares)
    )
    return neighbours.view(count, *points.shape)
