"""The audit's main attack: targeted margin PGD that spends its steps on the images that are nearly misclassified."""

from torch import Tensor

from robench.attacks.definition import ATTACKS, Attack, AuditStage, Problem, Role, threat_in
from robench.attacks.search.bounded import BoundedSearch
from robench.attacks.search.model import SearchModel
from robench.core.condition import Settings
from robench.core.progress import progress


def _search(problem: Problem, settings: Settings) -> Tensor:
    """`effort` is how many rounds in a row must break nothing before it ends. With 0 there is only the first look."""
    model = SearchModel(problem.model, problem.rows_a_call)
    # Images leave as they are broken, so the number of steps is not known.
    with progress(None, f"search, {len(problem.images)} images", "step") as bar:
        search = BoundedSearch(model, threat_in(settings), problem.images, problem.labels, bar.update)
        search.first_look()
        if settings["effort"]:
            search.attack_nearest()
        if settings["effort"] and settings["final_restarts"]:
            search.restart()
    return search.points


ATTACKS.add(
    Attack(
        "search",
        _search,
        {"eps": 8 / 255, "effort": 3, "final_restarts": 48},
        any_norm=True,
        splits_batches=True,
        passes_per_step=150,
        audit_stages=[
            AuditStage(
                "search", Role.SEARCH, fast_settings={"effort": 1, "final_restarts": 0}, brief_settings={"effort": 0}
            )
        ],
    )
)
