"""Results on disk: one Parquet file each."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from robench.core.data_names import name_of_path, source_of_corrupted
from robench.core.errors import RobenchError, first_line, unknown
from robench.core.files import atomic, check_format, parse_stored, slug
from robench.core.workspace import PathLike
from robench.results.details import Details
from robench.results.identity import Identity

log = logging.getLogger(__name__)

FORMAT = 1
METADATA_KEY = b"PANDAS_ATTRS"  # pandas.read_parquet shows it as DataFrame.attrs


@dataclass(frozen=True)
class Result:
    identity: Identity
    details: Details
    source: Path | pa.Table
    reused_at: str = ""
    """When a measurement last made it current again."""

    @property
    def last_used(self) -> str:
        return max(self.created, self.reused_at)

    @property
    def created(self) -> str:
        return self.details.provenance.created

    def columns(self, *names: str) -> dict[str, np.ndarray]:
        """Those of the named columns that the result has, in the order of its images."""
        table = self.source if isinstance(self.source, pa.Table) else read_table(self.source, names)
        return {name: table[name].to_numpy() for name in names if name in table.column_names}

    def rows(self) -> pd.DataFrame:
        return (self.source if isinstance(self.source, pa.Table) else read_table(self.source)).to_pandas()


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

    def forget(self, identity: Identity) -> None:
        if path := self.path(identity):
            _set_aside(path)
            shutil.rmtree(path.with_suffix(".pieces"), ignore_errors=True)

    def set_aside(self, results: Iterable[Result], pieces: str) -> None:
        """The files stay, under a name that nothing reads. Unfinished results that match `pieces` are dropped."""
        assert self.folder is not None
        for result in results:
            _set_aside(Path(str(result.source)))
        for folder in self.folder.glob(f"{pieces}.pieces"):
            shutil.rmtree(folder, ignore_errors=True)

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

    def by_keys(self, keys: Iterable[str]) -> list[Result]:
        wanted, paths = set(keys), self.folder.glob("*/*/*.parquet") if self.folder else ()
        return [read_result(path) for path in paths if path.stem.rpartition("-")[2] in wanted]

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


def _set_aside(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.replace(path.with_suffix(".outdated"))


def read_result(path: Path) -> Result:
    with _reading(path):
        content = json.loads(pq.read_metadata(path).metadata[METADATA_KEY])
        check_format(content, FORMAT, path)
        return Result(parse_stored(content["identity"], Identity, path), Details.from_stored(content, path), path)


def write_result(path: Path | None, identity: Identity, table: pa.Table, details: Details) -> Result:
    if path is None:
        return Result(identity, details, table)
    metadata = {METADATA_KEY: json.dumps({"format": FORMAT, **details.stored(), "identity": asdict(identity)})}
    write_table(path, table.replace_schema_metadata(metadata))
    return Result(identity, details, path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise RobenchError(
            f"{path} is damaged ({first_line(error)[:100]}). Measure it again with `fresh=True`, or delete it."
        ) from error


def read_table(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    with _reading(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read(columns, use_threads=False)


def write_table(path: Path, table: pa.Table) -> None:
    with atomic(path) as temporary:
        pq.write_table(table, temporary, compression="zstd", write_page_checksum=True)
