"""Parquet files in the layout of Hugging Face's image data sets.

That is one file, or a folder of `train-*` and `validation-*` or `test-*` files.
"""

import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from robench.core.errors import RobenchError, some
from robench.core.files import cached, stamp_of
from robench.core.labels import is_split_header, rows_by_split
from robench.data.dataset import DataSet, Location
from robench.data.decoding import decode
from robench.data.images import Reader
from robench.data.layouts.arrays import ArraySet, StoredSplit, reading
from robench.data.layouts.folders import images_under, subfolders

PREFIXES = {"train": ("train",), "val": ("validation", "valid", "val", "test")}
"""How each split's file names begin, the likeliest first. The hub's test splits often have no labels."""
LABEL_COLUMNS = ("label", "labels", "fine_label")
ROWS_AT_A_TIME = 64


@dataclass(frozen=True)
class EncodedImages(Reader):
    """Reads encoded images that are concatenated in one file. `ends` has the offset at which each one ends."""

    path: Path
    ends: np.ndarray
    origin: Path
    bits: int | None

    def content(self, source: int) -> bytes:
        start = int(self.ends[source - 1]) if source else 0
        with self.path.open("rb", buffering=0) as file:
            file.seek(start)
            return file.read(int(self.ends[source]) - start)

    def read(self, source: int) -> Image.Image:
        return decode(f"row {source} of {self.origin}", io.BytesIO(self.content(source)), bits=self.bits)


def open_parquet(location: Location) -> DataSet | None:
    path = location.path
    if path.is_file():
        files = {"val": [path]} if path.suffix.lower() == ".parquet" else {}
    else:
        files = _split_files(path) if path.is_dir() else {}
    if not files:
        return None
    rows = _rows_by_split(files["val"]) if list(files) == ["val"] else None
    if rows:
        files = dict.fromkeys(rows, files["val"])

    def read(split: str) -> StoredSplit:
        return replace(_read(files[split], location.cache, location.bits), rows=rows[split] if rows else None)

    return ArraySet(location, files, read)


def _rows_by_split(paths: Sequence[Path]) -> dict[str, np.ndarray] | None:
    """Each split's rows according to a split column, or None if the files have none."""
    with reading(paths[0]):
        for column in filter(is_split_header, pq.read_schema(paths[0]).names):
            values = [value for path in paths for value in pq.read_table(path, columns=[column])[column].to_pylist()]
            if rows := rows_by_split(column, values, paths[0]):
                return rows
    return None


def _split_files(root: Path) -> dict[str, list[Path]]:
    """Find each split's Parquet files in `root` and its subfolders."""
    inner = subfolders(root)
    folders = [root, *(inner if len(inner) <= 4 else [])]  # more would be classes
    found = sorted(path for folder in folders for path in folder.glob("[!.]*.parquet"))
    # Beside image files, a Parquet file may be only their metadata.
    if not found or (any(images_under(root)) and not _has_images(found[0])):
        return {}

    def with_prefix(prefix: str) -> list[Path]:
        return [
            path
            for path in found
            if re.match(rf"{prefix}\b", path.stem.replace("_", "-").lower()) or path.parent.name == prefix
        ]

    files = {}
    for split, prefixes in PREFIXES.items():
        if paths := next(filter(None, map(with_prefix, prefixes)), None):
            files[split] = paths
    files = files or {"val": found}
    for paths in files.values():
        if len(places := {path.parent for path in paths}) > 1:
            raise RobenchError(f"{root} holds several data sets, in {some(sorted(places))}. Point at one.")
        shards = re.search(r"-of-(\d+)", paths[0].name)
        if shards and int(shards[1]) != len(paths):
            raise RobenchError(
                f"{paths[0]} is one of {int(shards[1])} files, but {len(paths)} are there. Get the rest."
            )
    return files


def _has_images(path: Path) -> bool:
    try:
        return bool(_columns(path))
    except RobenchError:
        return False


def _columns(path: Path) -> tuple[str, str, list[str]]:
    """The image column, the label column, and the classes' names if the file has them."""
    with reading(path):
        schema = pq.read_schema(path)
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    images = [each.name for each in schema if pa.types.is_struct(each.type) and each.type.get_field_index("bytes") >= 0]
    labels = [name for name in LABEL_COLUMNS if name in schema.names]
    if len(images) != 1 or not labels:
        raise RobenchError(
            f"{path} needs one column of images with their bytes, and one called label. It has {some(schema.names, 6)}."
        )
    return images[0], labels[0], features.get(labels[0], {}).get("names", [])


def _read(paths: Sequence[Path], cache: Path, bits: int | None) -> StoredSplit:
    image, label, names = columns = _columns(paths[0])
    if odd := [path for path in paths if _columns(path) != columns]:
        raise RobenchError(f"{odd[0]} has other columns or classes than {paths[0].name}.")

    def unpack(target: Path) -> None:
        """Write the encoded images, followed by the offset at which each one ends."""
        ends = []
        with target.open("wb") as file:
            for path in paths:
                with (
                    reading(path),
                    pq.ParquetFile(
                        path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
                    ) as source,
                ):
                    for rows in source.iter_batches(ROWS_AT_A_TIME, columns=[image], use_threads=False):
                        for content in rows[0].field("bytes").to_pylist():
                            file.write(content or b"")
                            ends.append(file.tell())
            file.write(np.array(ends, np.int64).tobytes())

    parts = []
    for path in paths:
        with reading(path):
            values = pq.read_table(path, columns=[label])[label]
        if values.null_count or not len(values):
            raise RobenchError(f"{path} has {values.null_count} rows without a label, of {len(values)}.")
        listed = values.to_pylist()
        if pa.types.is_nested(values.type) and len({len(each) for each in listed}) > 1:
            raise RobenchError(f"{path} has several labels for some images. Each needs one class.")
        parts.append(np.array(listed))
    labels = np.concatenate(parts)
    raw = cached(cache / f"{stamp_of(*paths)}.images", unpack)
    ends = np.fromfile(raw, np.int64, offset=raw.stat().st_size - 8 * len(labels))
    origin = paths[0] if len(paths) == 1 else paths[0].parent
    return StoredSplit(EncodedImages(raw, ends, origin, bits), labels, len(labels), names)
