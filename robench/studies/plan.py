"""The jobs that a study stands for."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import product

from robench.core.errors import RobenchError, unknown
from robench.core.saved_models import find_saved
from robench.core.suites import FAMILIES
from robench.core.workspace import Workspace
from robench.core.zoo import RunName
from robench.corruptions.conditions import corruption_conditions
from robench.studies.job import Job
from robench.studies.study_file import Study
from robench.training.network import name_run
from robench.training.recipe import Recipe, load_recipe


@dataclass(frozen=True)
class Chain:
    """One model's jobs. The first trains it, or evaluates it if it is pretrained, and the others need only that."""

    run: RunName
    recipe: Recipe | None
    jobs: tuple[Job, ...]


def plan(workspace: Workspace, study: Study, data: str, data_name: str) -> list[Chain]:
    """`data` is what opens the data set, and `data_name` the name that the set goes by."""
    runs: dict[RunName, bool] = {}
    for entry in study.models:
        if saved := find_saved(workspace, entry.model):
            seed = RunName.parse(entry.model).seed
            if not (chosen := [run for run in saved.runs if seed in (None, run.seed)]):
                raise unknown("seed of a saved model", entry.model, map(str, saved.runs))
            runs |= dict.fromkeys(chosen, False)
        elif entry.pretrained:
            runs[RunName(entry.model)] = False
        else:
            budgets: Sequence[float | None] = entry.budgets or (None,)
            combinations = product(budgets, entry.tinted, study.seeds)
            runs |= {name_run(entry.model, *combination): True for combination in combinations}
    configurations = list(dict.fromkeys(run.configuration for run in runs))
    for name in (study.audit and study.audit.only) or ():
        if name not in configurations:
            raise RobenchError(f"[audit] only: {unknown('configuration', name, configurations)}")

    chains = []
    for run, is_trained in runs.items():
        measured = {"model": [str(run)], "data": data, "restrict_classes": study.restrict_classes}
        recipe, jobs = None, [Job("evaluate", str(run), measured)]
        if is_trained:
            recipe = load_recipe(workspace, study.recipe, run.model, data_name, study.epochs)
            jobs = [
                Job("train", str(run), asdict(run) | {"recipe": study.recipe, "epochs": study.epochs, "data": data})
            ]
        sections = {
            "attack": study.attack,
            "corrupt": None if study.corrupt and study.corrupt.together else study.corrupt,
            "audit": study.audit if study.audit and run.configuration in (study.audit.only or configurations) else None,
        }
        jobs += [
            Job(kind, str(run), {**measured, **section.keywords()}) for kind, section in sections.items() if section
        ]
        chains.append(Chain(run, recipe, tuple(jobs)))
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
