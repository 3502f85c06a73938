"""The imagenette-64 study's stored results in the clone, as one archive for each configuration.

Usage: python -m benchmarks.study_records WORKSPACE CONFIGURATION...

It copies those configurations' records and model cards into the clone, and remakes its tables and figures.

A configuration that still lacks a seed waits in records/unfinished, outside every table. To go on with it, unpack its
archive into WORKSPACE first. Its card will cover only the seeds whose weights are there.
"""

import shutil
import sys
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq

import robench
from robench.api.models import write_model_cards
from robench.core.model_spec import ModelSpec
from robench.core.workspace import Workspace
from robench.results.current import read_all_sets, require_results
from robench.results.store import Result, Store, read_table, write_result
from robench.results.trainings import PrimaryComparison, StudyRecord, start_study_record, study_record_path
from robench.studies.study_file import read_study

DATA = "imagenette"
STUDY = "imagenette-64"
CLONE = Path(__file__).parents[1]
RECORDS = CLONE / "reports" / DATA / "records"
UNFINISHED = RECORDS / "unfinished"
SEEDS = {0, 1, 2}
KEPT_FROM_REPORT = ("table[1-8].md", "figure[56].png", "radius.png")


def publish(workspace: Workspace, configurations: Sequence[str]) -> None:
    stored_sets, finished = list(read_all_sets(workspace, DATA)), []
    for configuration in configurations:
        results = require_results(configuration, stored_sets)
        waiting = UNFINISHED / f"{configuration}.tar.xz"
        if has_every_seed(results):
            pack(workspace, results, RECORDS / waiting.name)
            waiting.unlink(missing_ok=True)
            finished.append(configuration)
        else:
            pack(workspace, results, waiting)
    if finished:  # cards need weights, which unpacked records lack
        cards = {card.stem: card for card in write_model_cards(workspace) if card.parent.name == DATA}
        for configuration in finished:
            shutil.copy(cards[configuration], CLONE / "model_zoo" / "cards" / DATA)
    pack_study_record()
    with unpacked() as root:
        robench.report(root=root)
        for pattern in KEPT_FROM_REPORT:
            for path in (root / "reports" / DATA).glob(pattern):
                shutil.copy(path, RECORDS.parent)


def has_every_seed(results: Sequence[Result]) -> bool:
    seeds = defaultdict(set)
    for identity in (result.identity for result in results):
        seeds[identity.condition.label, identity.sample.digest].add(identity.model.seed)
    return all(found == SEEDS for found in seeds.values())


def pack(workspace: Workspace, results: Sequence[Result], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as folder, tarfile.open(path, "w:xz") as archive:
        for result in results:
            copy = _portable_copy(result, Store(Workspace.at(folder).results))
            archive.add(copy, copy.relative_to(folder), filter=_without_owner)
        for run in sorted({Path(str(result.source)).parent for result in results}):
            training = run / "training.json"
            archive.add(training, training.relative_to(workspace.root), filter=_without_owner)


def pack_study_record() -> None:
    """Write the archive that names the study's primary comparisons, and all the packed results as its own."""
    with unpacked() as root:
        workspace = Workspace.at(root)
        primary = [PrimaryComparison(**each.model_dump()) for each in read_study(workspace, STUDY).keys.primary]
        keys = [result.identity.key for stored in read_all_sets(workspace, DATA) for result in stored.results]
        path = study_record_path(workspace.results / DATA, STUDY)
        start_study_record(path, StudyRecord(STUDY, primary=primary), keys)
        with tarfile.open(RECORDS / "study.tar.xz", "w:xz") as archive:
            archive.add(path, path.relative_to(root), filter=_without_owner)


@contextmanager
def unpacked() -> Iterator[Path]:
    """A temporary workspace with the records of the finished configurations."""
    with TemporaryDirectory() as folder:
        for path in sorted(RECORDS.glob("*.tar.xz")):
            with tarfile.open(path) as archive:
                archive.extractall(folder, filter="data")
        yield Path(folder)


def _portable_copy(result: Result, store: Store) -> Path:
    """Without local paths, and uncompressed, so that xz sees what the files share."""
    path = store.path(result.identity)
    assert path is not None
    details = replace(result.details, data_state=None, inputs=(), spec=ModelSpec(result.identity.model.name))
    write_result(path, result.identity, read_table(Path(str(result.source))), details)
    pq.write_table(read_table(path), path, compression="none", write_page_checksum=True)
    return path


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", mode=0o644, deep=False)


if __name__ == "__main__":
    publish(Workspace.at(sys.argv[1]), sys.argv[2:])
