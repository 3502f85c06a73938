"""Collecting a result's rows in pieces, so that an interrupted measurement goes on."""

import json
import logging
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock

from robench.auditing.under_test import Rows
from robench.core.errors import RobenchError
from robench.core.files import write_bytes
from robench.results.metadata import METADATA_KEY, Details, Identity
from robench.results.old_formats import upgraded
from robench.results.provenance import provenance
from robench.results.store import OUTDATED_SUFFIX, Result, Store, read_result, read_table, write_result

log = logging.getLogger(__name__)


SECONDS_BETWEEN_PIECES = 20.0
MOST_LOOSE_BATCHES = 16
"""Each pins small blocks between its large tensors, whose place the heap then cannot use again."""


class Recorder:
    """Collects one result's rows. Any number of processes may add to it, and each image counts once."""

    def __init__(self, store: Store, identity: Identity, details: Details, *, replaces: bool = False) -> None:
        """`details` go with each piece, to say what made it. A result that it `replaces` stays until this is whole."""
        self._replaces = replaces
        self.identity, self.path, self._details = identity, store.path(identity), details
        self._unsaved: list[pa.Table] = []
        self._saved_at = time.monotonic()
        self._done = np.zeros(identity.sample.count, dtype=bool)
        if self.path and self._pieces.exists():
            with self._lock():
                for piece in _read_tables(self._pieces):
                    self._done[piece["index"].to_numpy()] = True

    @property
    def _pieces(self) -> Path:
        assert self.path is not None
        return self.path.with_suffix(".pieces")

    def _lock(self) -> FileLock:
        self._pieces.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self._pieces.parent / ".results.lock")

    def has(self, indices: Sequence[int]) -> bool:
        return bool(self._done[indices].all())

    def add(self, indices: Sequence[int], columns: Rows) -> None:
        self._unsaved.append(pa.table({"index": np.asarray(indices), **columns}))
        if len(self._unsaved) > MOST_LOOSE_BATCHES:
            self._unsaved = [_in_one(self._unsaved).combine_chunks()]
        self._done[indices] = True
        if time.monotonic() - self._saved_at > SECONDS_BETWEEN_PIECES:
            self.save()

    def save(self) -> None:
        if self.path and self._unsaved:
            with self._lock():
                if self._replaces or not self.path.exists():
                    write_result(
                        self._pieces / f"{uuid.uuid4().hex}.piece",
                        self.identity,
                        pa.concat_tables(self._unsaved),
                        self._details,
                    )
            self._unsaved = []
        self._saved_at = time.monotonic()

    def take_unsaved(self) -> list[pa.Table]:
        unsaved, self._unsaved = self._unsaved, []
        return unsaved

    def finish(self, unsaved: list[pa.Table], classes: pa.Array, describe: Callable[[pa.Table], Details]) -> Result:
        """Join the pieces, and add each image's class. `describe` turns the whole table into the result's details."""
        if self.path is None:
            table = self._join(unsaved).append_column("class", classes)
            return write_result(None, self.identity, table, describe(table))
        with self._lock():
            if self.path.exists() and not self._replaces:  # another process was faster
                result = read_result(self.path)
            else:
                table = self._join([*_read_tables(self._pieces), *unsaved]).append_column("class", classes)
                if self.path.exists():
                    write_bytes(self.path.with_suffix(OUTDATED_SUFFIX), self.path.read_bytes())
                result = write_result(self.path, self.identity, table, describe(table))
            shutil.rmtree(self._pieces, ignore_errors=True)
        return result

    def _join(self, pieces: list[pa.Table]) -> pa.Table:
        table = _in_one(pieces)
        indices, first = np.unique(table["index"].to_numpy(), return_index=True)
        if len(indices) != self.identity.sample.count:
            raise RobenchError(f"Pieces of {self.path} went missing while it was measured. Repeat the command.")
        return table.take(first).drop_columns("index")


def _in_one(pieces: Sequence[pa.Table]) -> pa.Table:
    # Pieces of an earlier release, or of an audit that followed other gradients, may lack some columns.
    shared = [name for name in pieces[-1].column_names if all(name in each.column_names for each in pieces)]
    return pa.concat_tables([piece.select(shared) for piece in pieces])


def read_pieces(store: Store, identity: Identity) -> list[Result]:
    """Each piece of an unfinished result, with an `index` column."""
    path, pieces = store.path(identity), []
    for table in _read_tables(path.with_suffix(".pieces")) if path else ():
        text = (table.schema.metadata or {}).get(METADATA_KEY)
        details = (
            Details.from_stored(upgraded(json.loads(text)), Path(str(path))) if text else Details(provenance("cpu"))
        )
        pieces.append(Result(identity, details, table))
    return pieces


def _read_tables(folder: Path) -> Iterator[pa.Table]:
    for path in sorted(folder.glob("*.piece")):
        try:
            yield read_table(path)
        except RobenchError:
            if path.exists():  # or another process has just finished the result
                log.warning("%s is damaged; its images will be measured again.", path)
                path.unlink(missing_ok=True)
