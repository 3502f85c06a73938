"""The searches of `robench.attacks.search` as attacks, with their parts in an audit. They serve every threat."""

from torch import Tensor

from robench.attacks.definition import ATTACKS, Attack, AuditStage, Problem, Role, threat_in
from robench.attacks.search.bounded import BoundedSearch
from robench.attacks.search.random_search import random_search
from robench.attacks.search.smallest import SmallestSearch
from robench.core.condition import Settings
from robench.core.progress import progress


def _search(problem: Problem, settings: Settings) -> Tensor:
    """`patience` is how many rounds in a row must break nothing before it ends. With 0 there is only the first look."""
    model = problem.search_model
    # Images leave as they are broken, so the number of steps is not known.
    with progress(None, f"search, {len(problem.images)} images", "step") as bar:
        search = BoundedSearch(model, threat_in(settings), problem.images, problem.labels, bar.update)
        search.first_look()
        if settings["patience"]:
            search.attack_nearest(settings["patience"])
            search.restart(settings["final_restarts"])
    return search.points


def _random_search(problem: Problem, settings: Settings) -> Tensor:
    """`steps` counts the queries for each image."""
    return random_search(
        problem.search_model,
        threat_in(settings),
        problem.images,
        problem.labels,
        problem.images if problem.starts is None else problem.starts,
        queries=settings["steps"],
    )


def _minimum_norm(problem: Problem, settings: Settings) -> Tensor:
    """Find each image's smallest adversarial perturbation, and keep it if that is within the bound."""
    threat = threat_in(settings)
    search = SmallestSearch(problem.search_model, threat.kind, problem.images, problem.labels)
    search.first_look()
    search.refine()
    return threat.project(search.adversarial, problem.images)


ATTACKS.add(
    Attack(
        "search",
        _search,
        {"eps": 8 / 255, "patience": 3, "final_restarts": 48},
        any_norm=True,
        splits_batches=True,
        passes_per_step=100,
        audit_stages=[
            AuditStage(
                "search",
                Role.SEARCH,
                fast_settings={"patience": 1, "final_restarts": 8},
                adapted_settings={"patience": 3, "final_restarts": 24},
                brief_settings={"patience": 0},
            )
        ],
    )
)
ATTACKS.add(
    Attack(
        "random_search",
        _random_search,
        {"eps": 8 / 255, "steps": 5000},
        any_norm=True,
        uses_gradients=False,
        passes_per_step=0.2,
        audit_stages=[
            AuditStage("random search", Role.SELF_CHECK, {"steps": 200}, adapted_settings={"steps": 1200}, order=60),
            # Square, which does this for AutoAttack, knows nothing of these threats.
            AuditStage("long random search", Role.THOROUGH, norms=("l0", "patch"), order=90),
        ],
    )
)
ATTACKS.add(
    Attack(
        "minimum_norm",
        _minimum_norm,
        {"eps": 8 / 255},
        any_norm=True,
        passes_per_step=500,
        audit_stages=[AuditStage("minimum norm", Role.THOROUGH, norms=("l0", "patch"))],
    )
)
