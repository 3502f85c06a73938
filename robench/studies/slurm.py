"""A study on Slurm, through submitit."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass

import submitit

from robench.core.errors import RobenchError, first_line
from robench.core.files import slug
from robench.studies.jobs import Task, Tasks

MAX_TIMEOUTS = 100  # a long training goes on through many time limits


@dataclass(frozen=True)
class Resources:
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    gpus: int = 1
    cpus: int = 8
    memory: str | None = None
    minutes: int = 1440


class _Requeued(submitit.helpers.Checkpointable):
    """Every job resumes by itself, so after pre-emption or a time limit it is simply run again."""

    def __call__(self, task: Task, processes: int, cpus: int) -> None:
        cores = str(max(1, cpus // processes))
        if (state := task.run({"OMP_NUM_THREADS": cores, "ROBENCH_CPUS": str(cpus)}, processes)) != "done":
            raise RobenchError(f"{task.name}: {state}; see {task.ledger.log(task.name)}")


def submit(tasks: Tasks, resources: Resources) -> int:
    """Submit what is neither done nor in the queue, and then the report. Returns how many jobs that is."""
    if not shutil.which("sbatch"):
        raise RobenchError("`slurm=True` needs sbatch, which is not on the PATH. Run this on a login node.")
    submitted: list[str] = []

    def queue(task: Task, needs: Sequence[str] = ()) -> list[str]:
        """The task's Slurm id, or nothing if it is done."""
        if slurm_id := task.ledger.slurm_id(task.name):
            return [slurm_id]
        if not needs and task.is_done():
            return []
        gpus = resources.gpus if task.job.kind == "train" else min(resources.gpus, 1)
        submitted.append(_submit(task, resources, gpus, "afterok:" + ":".join(needs) if needs else None))
        return submitted[-1:]

    firsts, rest = [], []
    for chain in tasks.chains:
        firsts += (first := queue(chain[0]))
        rest += [slurm_id for task in chain[1:] for slurm_id in queue(task, first)]
    awaited = [*firsts, *rest, *(slurm_id for task in tasks.shared for slurm_id in queue(task, firsts))]
    if submitted or not tasks.report.ledger.slurm_id(tasks.report.name):
        submitted.append(_submit(tasks.report, resources, 0, "afterany:" + ":".join(awaited) if awaited else None))
    return len(submitted)


def _submit(task: Task, resources: Resources, gpus: int, dependency: str | None) -> str:
    executor = submitit.SlurmExecutor(task.ledger.folder / "slurm", max_num_timeout=MAX_TIMEOUTS)
    cpus = resources.cpus * max(gpus, 1)
    executor.update_parameters(
        job_name=slug(task.name),
        partition=resources.partition,
        account=resources.account,
        qos=resources.qos,
        constraint=resources.constraint,
        gres=f"gpu:{gpus}" if gpus else None,
        cpus_per_task=cpus,
        srun_args=[f"--cpus-per-task={cpus}"],  # since Slurm 22.05, srun may not inherit it
        mem=resources.memory,
        time=resources.minutes,
        dependency=dependency,
        wckey=None,
        # Without the second, the measurements of a failed training would hold up the report for ever.
        additional_parameters={"requeue": True, "kill_on_invalid_dep": "yes"},
    )
    task.ledger.write(task.name, "waiting")
    try:
        slurm_id = executor.submit(_Requeued(), task, max(gpus, 1), cpus).job_id
    except submitit.core.utils.FailedJobError as error:
        raise RobenchError(
            f"Slurm refused {task.name}: {first_line(error)}\nCheck `partition=`, `gpus=` and `cpus=`."
        ) from error
    task.ledger.note_submission(task.name, slurm_id)
    return str(slurm_id)
