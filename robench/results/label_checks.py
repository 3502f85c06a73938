"""Signs, in a result on clean images, that the labels do not mean the model's outputs."""

from collections.abc import Iterator

import numpy as np

from robench.core.errors import some
from robench.core.flags import COLLAPSED
from robench.results.statistics import sign_test

MIN_IMAGES = 6
NEAR_CHANCE = 0.15  # of the way from chance to no error
MIN_GAIN = 0.1
MAX_P = 0.001
COLLAPSED_SHARE = 0.8


def label_flags(labels: np.ndarray, predictions: np.ndarray, outputs: int) -> list[str]:
    """Flags. Both arrays index the model's outputs, of which `outputs` competed."""
    if len(labels) < MIN_IMAGES or predictions.min() < 0 or (right := labels == predictions).mean() > 1 - MIN_GAIN:
        return []
    size = max(outputs, int(labels.max()) + 1, int(predictions.max()) + 1)
    # What guessing gets, with the model's own liking for each class.
    guessing = np.bincount(labels, minlength=size) @ np.bincount(predictions, minlength=size) / len(labels) ** 2
    chance = max(float(guessing), 1 / outputs) if labels.min() < labels.max() else 1 / outputs
    near_chance = right.mean() <= min(chance + NEAR_CHANCE * (1 - chance), 3 * chance + 1 / len(labels))
    doubts = ["accuracy near chance"] if near_chance else []

    def repairs(repaired: np.ndarray) -> bool:
        now_right = repaired == predictions
        wins, losses = int((now_right & ~right).sum()), int((right & ~now_right).sum())
        return wins - losses >= MIN_GAIN * len(labels) and sign_test(wins, losses) < (0.02 if near_chance else MAX_P)

    found = {name: repaired for name, repaired in _repairs(labels, predictions, size) if repairs(repaired)}
    if found:
        best = max(found, key=lambda name: (found[name] == predictions).mean())
        doubts.append(f"the labels look mismatched: {best} would give {100 * (found[best] == predictions).mean():.1f}%")
    return doubts


def collapse_flags(labels: np.ndarray, predictions: np.ndarray) -> list[str]:
    """On unbalanced data, a model that names one class whatever it sees looks both accurate and robust."""
    if len(labels) < MIN_IMAGES or predictions.min() < 0:
        return []
    favourite = np.bincount(predictions).argmax()
    others = predictions[labels != favourite]
    shares = (predictions == favourite).mean(), (others == favourite).mean() if len(others) else 0
    return [COLLAPSED] if min(shares) >= COLLAPSED_SHARE else []


def _repairs(labels: np.ndarray, predictions: np.ndarray, size: int) -> Iterator[tuple[str, np.ndarray]]:
    """The simplest first, which wins a tie."""
    shift = int(np.bincount((predictions - labels) % size).argmax())
    yield f"a shift of each label by {shift if shift <= size // 2 else shift - size:+}", (labels + shift) % size
    yield "the reverse order of the classes", size - 1 - labels
    for first in (0, 1):
        alphabetical = np.array(sorted(range(size), key=lambda index: str(index + first)))
        yield "numeric order of the classes in place of alphabetical (1, 10, 2)", alphabetical[labels]
        yield "alphabetical order of the classes (1, 10, 2) in place of numeric", alphabetical.argsort()[labels]
    # Each half of the images is judged by the order that fits the other, or any errors would suggest one.
    halves, repaired = labels.argsort(kind="stable").argsort() % 2 == 0, labels.copy()
    for half in (halves, ~halves):
        repaired[half] = _best_order(labels[~half], predictions[~half], size)[labels[half]]
    order = _best_order(labels, predictions, size)
    moves = [f"label {label} as output {order[label]}" for label in np.unique(labels) if order[label] != label]
    yield f"another order of the classes ({some(moves)})", repaired


def _best_order(labels: np.ndarray, predictions: np.ndarray, size: int) -> np.ndarray:
    from scipy.sparse import coo_array, eye_array  # slow to import, and seldom needed
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    used, places = np.unique(np.concatenate([labels, predictions]), return_inverse=True)
    # Sparse, since there may be 21,000 classes. Pairs that never occur cannot be chosen, so a label that is to
    # move gets a way back to each label that it is mistaken for. A tie leaves a class where it is.
    counts = coo_array((np.ones(len(labels)), tuple(places.reshape(2, -1))), shape=(len(used),) * 2).tocsr()
    # The weights are small whole numbers, because the solver outbids in steps of their smallest difference.
    agreement = 8 * counts + 4 * eye_array(len(used)) + (counts.T > 0)
    order = np.arange(size)
    order[used] = used[min_weight_full_bipartite_matching(agreement.tocsr(), maximize=True)[1]]
    return order
