"""Writing corrupted and tinted data sets as ordinary folders."""

import io
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robench.core.condition import Condition
from robench.core.errors import RobenchError, some
from robench.core.files import exclusively, write_bytes
from robench.core.places import Places
from robench.core.progress import progress
from robench.corruptions import jpeg
from robench.corruptions.applying import apply_condition
from robench.corruptions.flavors import FLAVORS
from robench.data.batches import Crop, batch_ranges, in_workers
from robench.data.contact_sheet import contact_sheet
from robench.data.dataset import DataSet
from robench.data.images import FileReader, ImageSet
from robench.data.manifest import SHEET_FILE, Manifest, read_manifest
from robench.data.preprocessing import as_picture
from robench.data.tint import offsets, tint
from robench.results.provenance import provenance
from robench.runtime.devices import made_current
from robench.runtime.exactness import true_float32
from robench.runtime.memory import halving_batches

log = logging.getLogger(__name__)

# From image indices to the files that they still lack, each as its path and content.
Maker = Callable[[Sequence[int]], Iterator[tuple[Path, bytes]]]
SPARE_SPACE = 1.15
SHEET_ROWS = 10
GPU_CHUNK = 256
"""As in `corrupt`, since a GPU's rounding may depend on the batch size."""


def build_corrupted(
    source: str,
    images: ImageSet,
    crop: Crop,
    conditions: Sequence[Condition],
    seed: int,
    out: Path,
    device: torch.device,
    workers: int,
    places: Places,
) -> None:
    """`out/corruption/severity/class/`. The files decode to exactly the pixels that `corrupt` scores on the fly."""
    conditions = [condition for condition in conditions if condition.severity]
    manifest = Manifest(
        *(
            "corrupted",
            source,
            images.digest,
            list(images.classes),
            images.indexed,
            provenance(device.type).shareable(places),
        ),
        count=len(images),
        flavor=conditions[0].variant,
        seed=seed,
        draws_on="cpu",
        cells={f"{condition.name}/{condition.severity}": condition.settings for condition in conditions},
    )
    with _building(out, manifest):
        # Only one process can feed a GPU, so there the cores decode and encode in threads.
        on_gpu = device.type != "cpu"
        threads = max(1, workers) if on_gpu else 1
        make = partial(_corrupted_files, images, crop, conditions, seed, out, device, threads)
        chunk = GPU_CHUNK if on_gpu else max(4, FLAVORS[str(manifest.flavor)].cpu_chunk)
        with made_current(device), true_float32():
            halving_batches(partial(_write_all, make, images, out, 0 if on_gpu else workers), chunk)
        names, levels = (list(dict.fromkeys(getattr(c, key) for c in conditions)) for key in ("name", "severity"))
        paths = {(c.name, c.severity): _corrupted_path(out, c, images.ids[0]) for c in conditions}
        rows = {name: [FileReader().read(str(paths[name, level])) for level in levels] for name in names}
        contact_sheet(rows, [f"severity {level}" for level in levels], out / SHEET_FILE)


def build_tinted(
    dataset: DataSet, splits: dict[str, ImageSet], out: Path, workers: int, places: Places, strength: float = 1.0
) -> None:
    """`out/train/class/` tinted, as PNG so that it equals tinting on the fly, and `out/val/class/` unchanged."""
    if dataset.tinted:
        raise RobenchError("This data set is tinted already.")
    training = splits["train"]
    listings = {split: images.listing_digest for split, images in splits.items()}
    tints = offsets(len(training.classes), strength).tolist()
    manifest = Manifest(
        "tinted",
        dataset.name,
        listings,
        list(training.classes),
        training.indexed,
        provenance("cpu").shareable(places),
        tints=tints,
    )
    with _building(out, manifest):
        for split, images in splits.items():
            _write_all(
                partial(_tinted_files, images, out / split, strength * (split == "train")),
                images,
                out,
                workers,
                chunk=32,
            )
        rows = {}
        for label in np.unique(training.labels)[:SHEET_ROWS]:
            indices = np.flatnonzero(training.labels == label)[:4]
            tinted = [FileReader().read(str(out / "train" / _named(training.ids[index], ".png"))) for index in indices]
            rows[training.classes[label]] = [training.picture(indices[0]), *tinted]
        contact_sheet(rows, ["original", *["tinted"] * 4], out / SHEET_FILE)


@contextmanager
def _building(out: Path, manifest: Manifest) -> Iterator[None]:
    """The manifest marks the set as incomplete until the block ends, so that nothing scores half a set."""
    if out.is_dir() and not read_manifest(out) and any(not path.name.startswith(".") for path in out.iterdir()):
        raise RobenchError(f"{out} is not empty. Choose another `out=`.")
    with exclusively(out, f"Another process is building {out}."):
        before = read_manifest(out)
        if before and (changed := manifest.differences(before)):
            raise RobenchError(
                f"{out} was built with other settings ({some(changed)}). Delete it, or choose another `out=`."
            )
        if not before:
            manifest.write(out)
        yield
        replace(before or manifest, complete=True).write(out)


def _write_all(make: Maker, images: ImageSet, out: Path, workers: int, chunk: int) -> None:
    # The size is estimated from what a few images, spread over the set, still lack.
    count, trial = len(images), images.spread(min(6, max(2, chunk)))
    files = list(make(trial))
    _check_space(count / len(trial) * sum(len(content) + 2048 for _, content in files), out)
    _write(lambda _: iter(files), trial)
    chunks = batch_ranges(count, chunk)
    with progress(count, f"building {out.name}", "image") as bar:
        for indices, _ in zip(chunks, in_workers(partial(_write, make), chunks, workers), strict=True):
            bar.update(len(indices))


def _write(make: Maker, indices: Sequence[int]) -> bool:
    for path, content in make(indices):
        write_bytes(path, content, durable=False)  # an fsync for each of 375,000 files would take hours
    return True


def _check_space(size: float, out: Path) -> None:
    if (needed := SPARE_SPACE * size) > (free := shutil.disk_usage(out).free):
        raise RobenchError(
            f"{out} needs about {needed / 1e9:.3g} GB more, and {free / 1e9:.3g} GB are free. Free some, or use `out=`."
        )
    log.info("Writing about %.3g GB to %s.", size / 1e9, out)


def _corrupted_files(
    images: ImageSet,
    crop: Crop,
    conditions: Sequence[Condition],
    seed: int,
    out: Path,
    device: torch.device,
    threads: int,
    indices: Sequence[int],
) -> Iterator[tuple[Path, bytes]]:
    crops: dict[int, Tensor] = {}
    with ThreadPoolExecutor(threads) as pool:
        spread = pool.map if threads > 1 else map
        reading = spread if isinstance(images.reader, FileReader) else map  # other readers need not be thread-safe
        for condition in conditions:
            paths = {index: _corrupted_path(out, condition, images.ids[index]) for index in indices}
            if not (lacking := [index for index, path in paths.items() if not _is_written(path)]):
                continue
            unread = [index for index in lacking if index not in crops]
            crops |= zip(unread, reading(lambda index: crop(images.read(index)), unread), strict=True)
            batch, ids = torch.stack([crops[index] for index in lacking]), [images.ids[index] for index in lacking]
            corrupted = apply_condition(batch.to(device), condition, seed, ids, jpeg=False).cpu()
            files = spread(partial(_encoded, condition.settings.get("jpeg")), corrupted)
            yield from zip([paths[index] for index in lacking], files, strict=True)


def _encoded(quality: int | None, pixels: Tensor) -> bytes:
    return jpeg.encode(pixels.expand(3, -1, -1), quality) if quality else _png(as_picture(pixels))


def _tinted_files(
    images: ImageSet, folder: Path, strength: float, indices: Sequence[int]
) -> Iterator[tuple[Path, bytes]]:
    copied = not strength and isinstance(images.reader, FileReader)
    for index in indices:
        path = folder / (images.ids[index] if copied else _named(images.ids[index], ".png"))
        if _is_written(path):
            continue
        if copied:
            yield path, images.reader.content(images.sources[index])
        else:
            picture = images.picture(index)
            yield (
                path,
                _png(tint(picture, images.labels[index], len(images.classes), strength) if strength else picture),
            )


def _is_written(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0  # a power cut can leave a renamed file empty


def _corrupted_path(out: Path, condition: Condition, image: str) -> Path:
    suffixes = (".JPEG", ".jpg") if "jpeg" in condition.settings else (".png",)
    return out / condition.name / str(condition.severity) / _named(image, *suffixes)


def _named(image: str, *suffixes: str) -> str:
    """The suffix is added, never replaced, so that a.jpg and a.png stay two files."""
    if any(part.startswith((".", "__")) or not part for part in image.split("/")):
        raise RobenchError(f"'{image}' cannot be a file in a class folder. Rename that class.")
    return image if image.lower().endswith(tuple(suffix.lower() for suffix in suffixes)) else image + suffixes[0]


def _png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=3, icc_profile=None)
    return file.getvalue()
