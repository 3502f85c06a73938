"""From a plan to tasks that know their files."""

from collections.abc import Sequence
from dataclasses import replace

from robench.core.files import slug
from robench.core.hashing import digest
from robench.core.workspace import Workspace
from robench.data.dataset import DataSet
from robench.results.inputs import Inputs
from robench.results.study_records import StudyRecord, start_study_record, study_record_path
from robench.results.trainings import WEIGHTS_FILE, run_folder
from robench.studies.job import Job
from robench.studies.ledger import Ledger
from robench.studies.plan import Chain, plan, shared_jobs
from robench.studies.study_file import Study
from robench.studies.task import Task, Tasks


def tasks_for(
    workspace: Workspace, ledger: Ledger, dataset: DataSet, study: Study, device: str | None, record: StudyRecord
) -> Tasks:
    """Make the tasks. Also write the plan to the ledger, and `record` beside the results."""
    chains = plan(workspace, study, str(dataset.argument), dataset.name)
    results = workspace.results / slug(dataset.name)
    record_path = study_record_path(results, str(study.path))
    with Inputs(workspace) as files:  # a job that is done must run again to vouch for files that have changed
        listed = [*files.of_files("labels", dataset.paths("val")), *files.of_registration(dataset.name)]
    images = [dataset.split("val").digest, *(each.digest for each in listed)]
    if any(chain.recipe for chain in chains):
        images.append(dataset.split("train").stamp)

    def task(job: Job, served: Sequence[Chain]) -> Task:
        is_all_ours = not job.plugins and all(chain.recipe and not chain.is_users for chain in served)
        recipes = [chain.recipe.model_dump() for chain in served if chain.recipe]
        return Task(
            job=replace(job, keywords={**job.keywords, "device": device}),
            ledger=ledger,
            root=workspace.root,
            results=tuple(results / slug(str(chain.run)) for chain in served),
            weights=tuple(
                run_folder(workspace, dataset.name, each.run) / WEIGHTS_FILE for each in served if each.recipe
            ),
            inputs=digest(images, *recipes) if is_all_ours else None,
            record=record_path,
        )

    own = [[task(job, [chain]) for job in chain.jobs] for chain in chains]
    shared = [task(each.job, each.chains) for each in shared_jobs(study, chains, str(dataset.argument))]
    report = Task(Job("report", "", {"data": dataset.name}, study.keys.plugins or ()), ledger, workspace.root)
    measuring = [each for group in (*own, shared) for each in group]
    ledger.write_plan([each.name for each in (*measuring, report)])
    done = [key for each in measuring if each.is_done() for key in ledger.read(each.name).keys]
    start_study_record(record_path, record, done)
    return Tasks(own, shared, report)
