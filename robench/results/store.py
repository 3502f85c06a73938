"""Results on disk: one Parquet file each, written in pieces while they are being measured."""

import json
import logging
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from robench.core.data_names import name_of_path, source_of_corrupted
from robench.core.errors import RobenchError, first_line, unknown
from robench.core.files import atomic, check_format, read_json, slug, write_json
from robench.core.workspace import PathLike
from robench.core.zoo import RunName
from robench.results.record import FORMAT, Identity

log = logging.getLogger(__name__)

METADATA_KEY = b"PANDAS_ATTRS"  # pandas.read_parquet shows it as DataFrame.attrs
SECONDS_BETWEEN_PIECES = 20.0


@dataclass(frozen=True)
class Result:
    identity: Identity
    details: dict[str, Any]
    """`flags`, `note`, `provenance`, and whatever else the kind of result adds."""
    source: Path | pa.Table

    @property
    def flags(self) -> list[str]:
        return list(self.details["flags"])

    @property
    def created(self) -> str:
        return str(self.details["provenance"]["created"])

    def columns(self, *names: str) -> dict[str, np.ndarray]:
        """Those of the named columns that the result has, in the order of its images."""
        table = self.source if isinstance(self.source, pa.Table) else _read_table(self.source, names)
        return {name: table[name].to_numpy() for name in names if name in table.column_names}

    def rows(self) -> pd.DataFrame:
        return (self.source if isinstance(self.source, pa.Table) else _read_table(self.source)).to_pandas()


class Store:
    """With no folder, results live in memory alone."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def path(self, identity: Identity) -> Path | None:
        if self.folder is None:
            return None
        condition = identity.condition
        name = f"{slug(condition.name)}{'' if condition.severity is None else f'-{condition.severity}'}-{identity.key}"
        return self.folder / slug(identity.sample.data) / slug(identity.model.name) / f"{name}.parquet"

    def find(self, identity: Identity) -> Result | None:
        path = self.path(identity)
        return read_result(path) if path and path.exists() else None

    def data_folders(self, data: PathLike | None = None) -> list[Path]:
        """The folder of each data set with results, or only that of `data`, which is a name or the set's path."""
        folders = {path.name: path for path in sorted(self.folder.glob("*")) if path.is_dir()} if self.folder else {}
        if data is None or not folders:
            return list(folders.values())
        for name in (str(data), name_of_path(Path(data)), source_of_corrupted(name_of_path(Path(data)))):
            if slug(name) in folders:
                return [folders[slug(name)]]
        raise unknown("data set with results", str(data), folders)

    def scan(self, data: str, pattern: str = "*/*") -> list[Result]:
        return self.scan_folder(self.folder / slug(data), pattern)[0] if self.folder else []

    @staticmethod
    def scan_folder(folder: Path, pattern: str = "*/*") -> tuple[list[Result], list[str]]:
        """The finished results of one data set, and a message for each file that cannot be read."""
        results, problems = [], []
        for path in sorted(folder.glob(f"{pattern}.parquet")):
            try:
                if not path.name.startswith("."):
                    results.append(read_result(path))
            except RobenchError as error:
                problems.append(str(error))
        return results, problems

    def save_training(self, data: str, run: RunName, metrics: Sequence[Mapping[str, float]]) -> None:
        assert self.folder is not None
        content = {"format": FORMAT, "data": data, "run": asdict(run), "metrics": metrics}
        write_json(self.folder / slug(data) / slug(str(run)) / "training.json", content)


def read_trainings(folder: Path) -> tuple[list[dict[str, Any]], list[str]]:
    trainings, problems = [], []
    for path in sorted(folder.glob("*/training.json")):
        try:
            trainings.append(read_json(path, FORMAT))
        except RobenchError as error:
            problems.append(str(error))
    return trainings, problems


def read_result(path: Path) -> Result:
    with _reading(path):
        details = json.loads(pq.read_metadata(path).metadata[METADATA_KEY])
        check_format(details, FORMAT, path)
        return Result(Identity.from_dict(details.pop("identity")), details, path)


def write_result(path: Path | None, identity: Identity, table: pa.Table, details: dict[str, Any]) -> Result:
    details = {"format": FORMAT, **details}
    if path is None:
        return Result(identity, details, table)
    metadata = {METADATA_KEY: json.dumps({**details, "identity": asdict(identity)})}
    _write_table(path, table.replace_schema_metadata(metadata))
    return Result(identity, details, path)


class Recorder:
    """Collects one result's rows. Any number of processes may add to it, and each image counts once."""

    def __init__(self, store: Store, identity: Identity) -> None:
        self.identity, self.path = identity, store.path(identity)
        self._unsaved: list[pa.Table] = []
        self._saved_at = time.monotonic()
        self._done = np.zeros(identity.sample.count, dtype=bool)
        if self.path and self._pieces.exists():
            with self._lock():
                for piece in self._read_pieces():
                    self._done[piece["index"].to_numpy()] = True

    @property
    def _pieces(self) -> Path:
        assert self.path is not None
        return self.path.with_suffix(".pieces")

    def _lock(self) -> FileLock:
        self._pieces.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self._pieces.parent / ".results.lock")

    def has(self, indices: range) -> bool:
        return bool(self._done[indices.start : indices.stop].all())

    def add(self, indices: range, columns: Mapping[str, Any]) -> None:
        self._unsaved.append(pa.table({"index": np.arange(indices.start, indices.stop), **columns}))
        self._done[indices.start : indices.stop] = True
        if time.monotonic() - self._saved_at > SECONDS_BETWEEN_PIECES:
            self.save()

    def save(self) -> None:
        if self.path and self._unsaved:
            with self._lock():
                if not self.path.exists():
                    _write_table(self._pieces / f"{uuid.uuid4().hex}.piece", pa.concat_tables(self._unsaved))
            self._unsaved = []
        self._saved_at = time.monotonic()

    def take_unsaved(self) -> list[pa.Table]:
        unsaved, self._unsaved = self._unsaved, []
        return unsaved

    def finish(self, unsaved: list[pa.Table], describe: Callable[[pa.Table], dict[str, Any]]) -> Result:
        """Join the pieces. `describe` turns the whole table into the result's details."""
        if self.path is None:
            table = self._join(unsaved)
            return write_result(None, self.identity, table, describe(table))
        with self._lock():
            if self.path.exists():  # another process was faster
                result = read_result(self.path)
            else:
                table = self._join([*self._read_pieces(), *unsaved])
                result = write_result(self.path, self.identity, table, describe(table))
            shutil.rmtree(self._pieces, ignore_errors=True)
        return result

    def _join(self, pieces: list[pa.Table]) -> pa.Table:
        table = pa.concat_tables(pieces)
        indices, first = np.unique(table["index"].to_numpy(), return_index=True)
        if len(indices) != self.identity.sample.count:
            raise RobenchError(f"Pieces of {self.path} went missing while it was measured. Repeat the command.")
        return table.take(first).drop_columns("index")

    def _read_pieces(self) -> Iterator[pa.Table]:
        for path in sorted(self._pieces.glob("*.piece")):
            try:
                yield _read_table(path)
            except RobenchError:
                log.warning("%s is damaged; its images will be measured again.", path)
                path.unlink()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise RobenchError(
            f"{path} is damaged ({first_line(error)[:100]}). Delete it and repeat the command that measures it."
        ) from error


def _read_table(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    with _reading(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read(columns, use_threads=False)


def _write_table(path: Path, table: pa.Table) -> None:
    with atomic(path) as temporary:
        pq.write_table(table, temporary, compression="zstd", write_page_checksum=True)
