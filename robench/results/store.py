"""Results on disk: one Parquet file each."""

import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from robench.core.errors import RobenchError, first_line, is_out_of_memory
from robench.core.files import atomic, check_format, parse_stored, slug
from robench.results.measurement import Measurement, measurement_of
from robench.results.metadata import METADATA_KEY, Details, Identity
from robench.results.old_formats import classes_from, known_fault, upgraded

log = logging.getLogger(__name__)


FORMAT = 1
OUTDATED_SUFFIX = ".outdated"


@dataclass(frozen=True)
class Result:
    """One model under one condition on one sample of images, with a record for each image."""

    identity: Identity
    details: Details
    source: Path | pa.Table
    reused_at: str = ""
    """When a measurement last made it current again."""
    revised_columns: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False, repr=False)
    """Shown in place of the stored ones, as when a later attack has broken an image that an audit left."""
    revised_by: tuple["Result", ...] = field(default=(), compare=False, repr=False)
    """The other results that those come from."""
    is_derived: bool = False
    """Whether it is no stored result at all, and only follows from `revised_by`."""

    @property
    def file(self) -> Path | None:
        return self.source if isinstance(self.source, Path) and not self.is_derived else None

    @property
    def stored_parts(self) -> list["Result"]:
        """The stored results that it takes to make this one."""
        parts = [part for other in self.revised_by for part in other.stored_parts]
        return parts if self.is_derived else [self, *parts]

    @property
    def measurement(self) -> Measurement:
        return measurement_of(self.identity.condition.kind)

    @property
    def method(self) -> str:
        return self.measurement.method(self.identity.condition, self.details.norm)

    @property
    def caveat(self) -> str:
        return self.measurement.caveat(self.identity.condition)

    @property
    def is_audit(self) -> bool:
        """Whether it is a worst case, of one threat or of their union."""
        return self.identity.condition.kind == "audit"

    @property
    def last_used(self) -> str:
        return max(self.created, self.reused_at)

    @property
    def created(self) -> str:
        return self.details.provenance.created

    def columns(self, *names: str) -> dict[str, np.ndarray]:
        """Read those of the named columns that the result has, in the order of its images."""
        table = self.source if isinstance(self.source, pa.Table) else read_table(self.source, names)
        stored = {name: table[name].to_numpy() for name in names if name in table.column_names}
        return stored | {name: values for name, values in self.revised_columns.items() if name in names}

    def rows(self) -> pd.DataFrame:
        table = self.source if isinstance(self.source, pa.Table) else read_table(self.source)
        rows = table.to_pandas()
        return rows.assign(**self.revised_columns) if self.revised_columns else rows


def classes_of(result: Result) -> np.ndarray:
    """Each image's class."""
    columns = result.columns("class", "image", "label")
    if "class" in columns or not len(columns.get("image", ())):
        return columns.get("class", np.array([], dtype=object))
    return classes_from(columns)


def newest(results: Iterable[Result]) -> Result:
    return max(results, key=lambda result: result.last_used)


def correction_of(result: Result) -> str | None:
    """Why an earlier release got this result wrong, if it did."""
    return known_fault(result.identity, result.details)


class Store:
    """The folder of a workspace's results. With no folder, results live in memory alone."""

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

    def drop_pieces(self, identity: Identity) -> None:
        """Delete what an unfinished measurement of this result has saved."""
        if path := self.path(identity):
            shutil.rmtree(path.with_suffix(".pieces"), ignore_errors=True)

    def set_aside(self, results: Iterable[Result], pieces: str | None = None) -> None:
        """Rename their files so that nothing reads them, and drop the unfinished results that match `pieces`."""
        assert self.folder is not None
        for path in (result.source for result in results if isinstance(result.source, Path)):
            with suppress(FileNotFoundError):
                path.replace(path.with_suffix(OUTDATED_SUFFIX))
        for folder in self.folder.glob(f"{pieces}.pieces") if pieces else ():
            shutil.rmtree(folder, ignore_errors=True)

    def data_folders(self) -> list[Path]:
        """The folder of each data set with results."""
        return [path for path in sorted(self.folder.glob("*")) if path.is_dir()] if self.folder else []

    def latest(self, data: str) -> Result | None:
        """The result on this data set that was written last."""
        paths = (self.folder / slug(data)).glob("*/[!.]*.parquet") if self.folder else ()
        with suppress(ValueError, OSError, RobenchError):  # there is none, or it is damaged
            return read_result(max(paths, key=lambda path: path.stat().st_mtime_ns))
        return None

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


def read_result(path: Path) -> Result:
    with _reading(path):
        status = path.stat()
    return _parsed(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _parsed(path: Path, _stamp: object) -> Result:
    """Cached by the file's stamp, since one command looks at each result several times."""
    with _reading(path):
        content = json.loads(pq.read_metadata(path).metadata[METADATA_KEY])
        check_format(content, FORMAT, path)
        return Result(
            parse_stored(content["identity"], Identity, path), Details.from_stored(upgraded(content), path), path
        )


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
        if is_out_of_memory(error):  # which says nothing of the file, and a damaged one may get deleted
            raise
        raise RobenchError(
            f"{path} is damaged ({first_line(error)[:100]}). Measure it again with `fresh=True`, or delete it."
        ) from error


def read_table(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    with _reading(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read(columns, use_threads=False)


def write_table(path: Path, table: pa.Table) -> None:
    with atomic(path) as temporary:
        pq.write_table(table, temporary, compression="zstd", write_page_checksum=True)
