"""The jobs that a study stands for."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import product

import timm

from robench.core.errors import RobenchError, unknown
from robench.core.saved_models import find_saved
from robench.core.suites import FAMILIES
from robench.core.workspace import Workspace
from robench.core.zoo import RunName, architecture_of, in_zoo
from robench.corruptions.conditions import corruption_conditions
from robench.studies.job import Job
from robench.studies.study_file import SECTIONS, Study
from robench.training.recipe import Recipe
from robench.training.request import Request


@dataclass(frozen=True)
class Chain:
    """One model's jobs. The first trains it, or evaluates it if it is pretrained, and the others need only that."""

    run: RunName
    recipe: Recipe | None
    jobs: tuple[Job, ...]

    @property
    def is_users(self) -> bool:
        """Whether a trained model's code is a user's own, which only its jobs can check."""
        return not in_zoo(self.run.model) and not timm.is_model(architecture_of(self.run.model))


def plan(workspace: Workspace, study: Study, data: str, data_name: str) -> list[Chain]:
    """`data` is what opens the data set, and `data_name` the name that the set goes by."""
    runs: dict[RunName, tuple[Recipe, Job] | None] = {}
    for entry in study.models:
        if saved := find_saved(workspace, entry.model):
            seed = RunName.parse(entry.model).seed
            if not (chosen := [run for run in saved.runs if seed in (None, run.seed)]):
                raise unknown("seed of a saved model", entry.model, map(str, saved.runs))
            runs |= dict.fromkeys(chosen)
        elif entry.pretrained:
            runs[RunName(entry.model)] = None
        else:
            budgets: Sequence[float | None] = entry.budgets or (None,)
            combinations = product(budgets, entry.tinted, study.seeds)
            for budget, tinted, seed in combinations:
                asked = {
                    "budget": budget,
                    "tinted": tinted,
                    "seed": seed,
                    "recipe": study.recipe,
                    "epochs": study.epochs,
                }
                asked |= entry.model_dump(include={"model", "adversarial", "eps", "augmix", "noise"}, exclude_none=True)
                run, recipe, factory = Request(**asked).resolve(workspace, data_name)  # type: ignore[arg-type]
                named = {"budget": run.budget} if factory or recipe.method else asdict(run)
                training = recipe, Job("train", str(run), {**named, **asked, **named, "data": data})
                if runs.setdefault(run, training) != training:
                    raise RobenchError(f"The study trains {run} twice, with different settings.")
    configurations = list(dict.fromkeys(run.configuration for run in runs))
    sections = {kind: section for kind in SECTIONS if (section := getattr(study, kind))}
    for kind, section in sections.items():
        for name in getattr(section, "only", None) or ():
            if name not in configurations:
                raise RobenchError(f"[{kind}] only: {unknown('configuration', name, configurations)}")

    chains = []
    for run, trained in runs.items():
        measured = {"model": [str(run)], "data": data, "restrict_classes": study.restrict_classes}
        jobs = [trained[1] if trained else Job("evaluate", str(run), measured)]
        jobs += [
            Job(kind, f"{run}{ending}", {**measured, **keywords})
            for kind, section in sections.items()
            if run.configuration in (getattr(section, "only", None) or configurations)
            and not getattr(section, "together", False)
            for ending, keywords in section.jobs().items()
        ]
        chains.append(Chain(run, trained[0] if trained else None, tuple(jobs)))
    return chains


def shared_jobs(study: Study, chains: Sequence[Chain], data: str) -> list[Job]:
    """The jobs that measure all models at once, and so need the first job of every chain."""
    if not (corrupt := study.corrupt) or not corrupt.together:
        return []
    asked = {
        condition.name for condition in corruption_conditions(corrupt.corruptions, None, corrupt.flavor or "imagenet-c")
    }
    keywords = {
        "model": [str(chain.run) for chain in chains],
        "data": data,
        "restrict_classes": study.restrict_classes,
        **corrupt.keywords(),
    }
    return [
        Job("corrupt", family, keywords | {"corruptions": names})
        for family, members in FAMILIES.items()
        if (names := [name for name in members if name in asked])
    ]
