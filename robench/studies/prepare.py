"""From a plan to tasks that know their files."""

from collections.abc import Sequence

from robench.data.dataset import DataSet
from robench.hashing import digest
from robench.models.loading import WEIGHTS_FILE, run_folder
from robench.storage import slug
from robench.studies.ledger import Ledger
from robench.studies.plan import Chain
from robench.studies.task import Task
from robench.workspace import Workspace


def tasks_for(
    workspace: Workspace, ledger: Ledger, dataset: DataSet, chains: Sequence[Chain], device: str | None
) -> tuple[list[list[Task]], Task]:
    """Each chain's tasks, and the report's. Records them as the study's plan."""
    images = [dataset.split("val").digest]
    if any(chain.recipe for chain in chains):
        images.append(dataset.split("train").listing_digest)
    results = workspace.results / slug(dataset.name)
    tasks = [
        [
            Task(
                job.name,
                (*job.arguments, *(("--device", device) if device else ())),
                ledger,
                workspace.root,
                results / slug(job.model),
                run_folder(workspace, dataset.name, chain.run) / WEIGHTS_FILE if chain.recipe else None,
                digest(images, chain.recipe and chain.recipe.model_dump()),
            )
            for job in chain.jobs
        ]
        for chain in chains
    ]
    report = Task("report", ("report", "--data", dataset.name), ledger, workspace.root, results, None, "")
    ledger.write_plan([task.name for chain in tasks for task in chain] + [report.name])
    return tasks, report
