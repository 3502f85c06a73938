"""The jobs that a study stands for."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product

import timm

from robench.core.condition import Settings
from robench.core.errors import RobenchError, unknown
from robench.core.model_spec import find_saved
from robench.core.workspace import Workspace
from robench.core.zoo import RunName, architecture_of, in_zoo
from robench.studies.jobs import Job
from robench.studies.study_file import ModelEntry, Section, Study, StudyKeys
from robench.training.recipe import Recipe
from robench.training.run import Request


@dataclass(frozen=True)
class Chain:
    """One model's jobs. The first trains it, or evaluates it if it is pretrained, and the others need only that."""

    run: RunName
    recipe: Recipe | None
    jobs: tuple[Job, ...]

    @property
    def is_users(self) -> bool:
        """Whether a trained model's network or loss is a user's own, which only its jobs can check."""
        return not in_zoo(self.run.model) and not timm.is_model(architecture_of(self.run.model))


@dataclass(frozen=True)
class SharedJob:
    """It measures several models at once, and so needs the first job of each."""

    job: Job
    chains: Sequence[Chain]


def plan(
    workspace: Workspace, study: Study, data: str, data_name: str, default_recipe: str | None = None
) -> list[Chain]:
    """`data` is what opens the data set, `data_name` the name that it goes by, and `default_recipe` its own."""
    chains: dict[RunName, Chain] = {}
    for entry in study.keys.models:
        for chain in _first_jobs(entry, study.keys, workspace, data, data_name, default_recipe):
            if chains.setdefault(chain.run, chain) != chain:
                raise RobenchError(f"The study trains {chain.run} twice, with different settings.")
    _check_configurations(study, list(dict.fromkeys(run.configuration for run in chains)))

    def measuring(run: RunName) -> Iterator[Job]:
        for section in study.sections:
            if section.covers(run.configuration) and not section.shared.together:
                keywords = {**_measured([run], study.keys, data), **section.keywords}
                yield Job(section.measurement.name, f"{run}{section.suffix}", keywords, study.keys.plugins or ())

    return [replace(chain, jobs=(*chain.jobs, *measuring(chain.run))) for chain in chains.values()]


def shared_jobs(study: Study, chains: Sequence[Chain], data: str) -> list[SharedJob]:
    def split(section: Section) -> Iterator[SharedJob]:
        covered = [chain for chain in chains if section.covers(chain.run.configuration)]
        keywords = {**_measured([chain.run for chain in covered], study.keys, data), **section.keywords}
        for part, changes in section.measurement.jobs_for_all_models(section.settings).items():
            job = Job(
                section.measurement.name, part + section.suffix, {**keywords, **changes}, study.keys.plugins or ()
            )
            yield SharedJob(job, covered)

    return [job for section in study.sections if section.shared.together for job in split(section)]


def _measured(runs: Sequence[RunName], keys: StudyKeys, data: str) -> Settings:
    return {"model": list(map(str, runs)), "data": data, "restrict_classes": keys.restrict_classes}


def _first_jobs(
    entry: ModelEntry, keys: StudyKeys, workspace: Workspace, data: str, data_name: str, default_recipe: str | None
) -> Iterator[Chain]:
    """A chain of one job for each run that an entry of [[models]] stands for."""
    for run in (trained := _trained_already(entry, workspace)):
        yield Chain(run, None, (Job("evaluate", str(run), _measured([run], keys, data)),))
    if trained:
        return
    budgets: Sequence[float | None] = entry.budgets or (None,)
    method = entry.model_dump(exclude={"budgets", "tinted", "pretrained"}, exclude_none=True)
    for budget, tinted, seed in product(budgets, entry.tinted, keys.seeds):
        asked = {
            "budget": budget,
            "tinted": tinted,
            "seed": seed,
            "recipe": keys.recipe,
            "epochs": keys.epochs,
            **method,
        }
        run, recipe, factory = Request(**asked).resolve(workspace, data_name, default_recipe)
        # The run's name is no model to train where it spells a factory or a method of training.
        resolved = {"budget": run.budget} if factory or recipe.method_name else asdict(run)
        plugins = keys.plugins if recipe.method else None
        job = Job("train", str(run), {**resolved, **asked, **resolved, "data": data}, plugins or ())
        yield Chain(run, recipe, (job,))


def _trained_already(entry: ModelEntry, workspace: Workspace) -> list[RunName]:
    if saved := find_saved(workspace, entry.model):
        seed = RunName.parse(entry.model).seed
        if not (chosen := [run for run in saved.runs if seed in (None, run.seed)]):
            raise unknown("seed of a saved model", entry.model, map(str, saved.runs))
        return chosen
    return [RunName(entry.model)] if entry.pretrained else []


def _check_configurations(study: Study, configurations: Sequence[str]) -> None:
    named = [(f"[{each.measurement.name}] only", name) for each in study.sections for name in each.shared.only or ()]
    named += [("[[primary]]", name) for each in study.keys.primary for name in (each.first, each.second)]
    for place, name in named:
        if name not in configurations:
            raise RobenchError(f"{place}: {unknown('configuration', name, configurations)}")
