"""From a plan to tasks that know their files."""

from collections.abc import Sequence
from dataclasses import replace

from robench.core.files import slug
from robench.core.hashing import digest
from robench.core.workspace import Workspace
from robench.data.dataset import DataSet
from robench.results.inputs import Inputs
from robench.results.trainings import WEIGHTS_FILE, run_folder
from robench.studies.job import Job
from robench.studies.ledger import Ledger
from robench.studies.plan import Chain, plan, shared_jobs
from robench.studies.study_file import Study
from robench.studies.task import Task, Tasks


def tasks_for(workspace: Workspace, ledger: Ledger, dataset: DataSet, study: Study, device: str | None) -> Tasks:
    """Also records them as the study's plan."""
    chains = plan(workspace, study, str(dataset.argument), dataset.name)
    with Inputs(workspace) as files:  # a job that is done must run again to vouch for files that have changed
        listed = [*files.of_files("labels", dataset.paths("val")), *files.of_registration(dataset.name)]
    images = [dataset.split("val").digest, *(each.digest for each in listed)]
    if any(chain.recipe for chain in chains):
        images.append(dataset.split("train").stamp)

    def task(job: Job, served: Sequence[Chain]) -> Task:
        return Task(
            replace(job, keywords={**job.keywords, "device": device}),
            ledger,
            workspace.root,
            tuple(workspace.results / slug(dataset.name) / slug(str(chain.run)) for chain in served),
            tuple(run_folder(workspace, dataset.name, chain.run) / WEIGHTS_FILE for chain in served if chain.recipe),
            digest(images, *(chain.recipe and chain.recipe.model_dump() for chain in served))
            if all(chain.recipe and not chain.is_users for chain in served)
            else None,
        )

    own = [[task(job, [chain]) for job in chain.jobs] for chain in chains]
    shared = [task(job, chains) for job in shared_jobs(study, chains, str(dataset.argument))]
    report = Task(Job("report", "", {"data": dataset.name}), ledger, workspace.root, (), (), None)
    ledger.write_plan([each.name for group in (*own, shared, [report]) for each in group])
    return Tasks(own, shared, report)
