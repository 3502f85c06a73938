"""`robench data build`: writing corrupted and tinted data sets as ordinary folders."""

import io
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from robench.core.condition import Condition
from robench.core.data_names import BUILD_TARGETS
from robench.core.errors import RobenchError, some, unknown
from robench.core.files import atomic, exclusively, slug, write_bytes
from robench.core.fonts import Font, default_font, fallback_fonts
from robench.core.places import Places
from robench.core.progress import progress
from robench.core.terminal import start_of
from robench.core.workspace import PathLike, Workspace
from robench.corruptions import jpeg
from robench.corruptions.applying import apply_condition, corruption_conditions
from robench.corruptions.definition import CORRUPTIONS, FLAVORS
from robench.data.batches import Crop, batch_ranges, in_workers
from robench.data.corruptible import crop_for, flavor_for
from robench.data.dataset import DataSet
from robench.data.images import FileReader, ImageSet
from robench.data.manifest import SHEET_FILE, Manifest, read_manifest
from robench.data.named_sets import add, open_data
from robench.data.preprocessing import as_picture
from robench.data.tint import offsets, tint
from robench.results.provenance import provenance
from robench.runtime.cores import cpu_count
from robench.runtime.devices import Runtime, made_current, true_float32
from robench.runtime.memory import halving_batches

log = logging.getLogger(__name__)


Encoder = Callable[[Sequence[int]], Iterator[tuple[Path, bytes]]]
"""Yields the path and content of each file that the images with these indices do not have yet."""

SPARE_SPACE = 1.15
"""The free disk space that a build asks for, as a multiple of its estimated size."""
FILE_OVERHEAD_BYTES = 2048
"""What a file takes beyond its content, on average: half of a disk block."""
SHEET_ROWS = 10
"""The number of classes on a tinted set's contact sheet."""
GPU_CHUNK = 256
"""The batch size on a GPU. It is the default of `robench corrupt`, since rounding may depend on it."""
# Of the contact sheet, in pixels.
TILE = 128
GAP = 4
LABEL_WIDTH = 170
HEADER_HEIGHT = 26
FONT_SIZE = 13


def build_data(
    target: str,
    data: PathLike | None = None,
    *,
    out: Path | None = None,
    corruptions: Sequence[str] = (),
    severities: Sequence[int] = (),
    flavor: str | None = None,
    limit: int | None = None,
    eval_seed: int = 0,
    tint_strength: float | None = None,
    skip_unreadable: bool = False,
    device: str | None = None,
    workers: int | None = None,
    root: PathLike | None = None,
) -> tuple[Path, str]:
    """Write a corrupted or tinted set as class folders and register it. The keywords are the flags of `data build`.

    Returns the set's folder, and the `data` argument that opens it: its name or, if that is taken, its path.
    """
    if (target := target.lower()) not in BUILD_TARGETS:
        raise unknown("build target", target, BUILD_TARGETS)
    wanted = BUILD_TARGETS[target]
    workspace = Workspace.at(root)
    corrupted = wanted.kind == "corrupted"
    if not corrupted and (corruptions or severities or flavor or limit):
        raise RobenchError("`corruptions=`, `severities=`, `flavor=` and `limit=` apply to corrupted sets only.")
    if corrupted and tint_strength is not None:
        raise RobenchError("`tint_strength=` applies to tinted sets only.")
    source = open_data(data or wanted.source, workspace)
    name = target if wanted.source else slug(f"{source.name}-c" if corrupted else f"tinted-{source.name}")
    folder = out or workspace.datasets / name
    workers = cpu_count() if workers is None else workers

    def images(split: str) -> ImageSet:
        sample = source.split(split).sample(limit, eval_seed)
        return sample.without_unreadable() if skip_unreadable else sample

    if corrupted:
        flavor = flavor_for(whole := source.split("val"), flavor)
        chosen = Runtime.choose(device, shard=False).device
        conditions = corruption_conditions(corruptions or "all", severities or None, flavor, chosen.type)
        if any(CORRUPTIONS[condition.name].user_code for condition in conditions if condition.severity):
            workers = 0  # a spawned worker would not have the user's corruption registered
        _build_corrupted(
            source.name,
            images("val"),
            crop_for(flavor, whole),
            conditions,
            eval_seed,
            folder,
            chosen,
            workers,
            workspace.places(),
        )
    else:
        _build_tinted(
            source,
            {split: images(split) for split in dict.fromkeys(["train", *source.splits])},
            folder,
            workers,
            workspace.places(),
            tint_strength or 1.0,
        )
    try:
        add(workspace, name, folder)
    except RobenchError as error:
        log.warning("The set is built, but not registered. %s", error)
        return folder, str(folder)
    return folder, name


def _build_corrupted(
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
    """Write `out/corruption/severity/class/`. The files decode to exactly the pixels that `robench corrupt` scores."""
    conditions = [condition for condition in conditions if condition.severity]
    manifest = Manifest(
        kind="corrupted",
        source=source,
        images=images.digest,
        classes=list(images.classes),
        indexed=images.indexed,
        provenance=provenance(device.type).shareable(places),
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
        encode = partial(_corrupted_files, images, crop, conditions, seed, out, device, threads)
        chunk = GPU_CHUNK if on_gpu else max(4, FLAVORS[str(manifest.flavor)].cpu_chunk)
        with made_current(device), true_float32():
            halving_batches(partial(_write_all, encode, images, out, 0 if on_gpu else workers), chunk)
        names = list(dict.fromkeys(condition.name for condition in conditions))
        levels = list(dict.fromkeys(condition.severity for condition in conditions))
        paths = {(c.name, c.severity): _corrupted_path(out, c, _in_class_folder(images, 0)) for c in conditions}
        rows = {name: [FileReader().read(str(paths[name, level])) for level in levels] for name in names}
        contact_sheet(rows, [f"severity {level}" for level in levels], out / SHEET_FILE)


def _build_tinted(
    dataset: DataSet, splits: dict[str, ImageSet], out: Path, workers: int, places: Places, strength: float = 1.0
) -> None:
    """Write `out/train/class/` with a tint, and `out/val/class/` without. PNG keeps it equal to tinting on the fly."""
    if dataset.tinted:
        raise RobenchError("This data set is tinted already.")
    training = splits["train"]
    listings = {split: images.listing_digest for split, images in splits.items()}
    tints = offsets(len(training.classes), strength).tolist()
    manifest = Manifest(
        kind="tinted",
        source=dataset.name,
        images=listings,
        classes=list(training.classes),
        indexed=training.indexed,
        provenance=provenance("cpu").shareable(places),
        tints=tints,
    )
    with _building(out, manifest):
        for split, images in splits.items():
            encode = partial(_tinted_files, images, out / split, strength if split == "train" else 0)
            _write_all(encode, images, out, workers, chunk=32)
        rows = {}
        for label in np.unique(training.labels)[:SHEET_ROWS]:
            indices = np.flatnonzero(training.labels == label)[:4]
            tinted = [
                FileReader().read(str(out / "train" / _file_name(_in_class_folder(training, index), ".png")))
                for index in indices
            ]
            rows[training.classes[label]] = [training.picture(indices[0]), *tinted]
        contact_sheet(rows, ["original", *["tinted"] * 4], out / SHEET_FILE)


@contextmanager
def _building(out: Path, manifest: Manifest) -> Iterator[None]:
    """Lock `out`, and mark it as incomplete in its manifest until the block ends, so that nothing scores half a set."""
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


def _write_all(encode: Encoder, images: ImageSet, out: Path, workers: int, chunk: int) -> None:
    """Check that the disk has room, and write the missing files of all images, `chunk` images at a time."""
    # The space needed is estimated from the missing files of a few evenly spaced images.
    count = len(images)
    trial = images.spread(min(6, max(2, chunk)))
    files = list(encode(trial))
    _check_space(count / len(trial) * sum(len(content) + FILE_OVERHEAD_BYTES for _, content in files), out)
    _write(lambda _: iter(files), trial)
    chunks = batch_ranges(count, chunk)
    with progress(count, f"building {out.name}", "image") as bar:
        for indices, _ in zip(chunks, in_workers(partial(_write, encode), chunks, workers), strict=True):
            bar.update(len(indices))


def _write(encode: Encoder, indices: Sequence[int]) -> bool:
    for path, content in encode(indices):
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
    """An `Encoder` for corrupted images. Each image is read once for all conditions."""
    crops: dict[int, Tensor] = {}
    with ThreadPoolExecutor(threads) as pool:
        map_encoding = pool.map if threads > 1 else map
        map_reading = map_encoding if isinstance(images.reader, FileReader) else map  # only files are thread-safe
        for condition in conditions:
            paths = {index: _corrupted_path(out, condition, _in_class_folder(images, index)) for index in indices}
            if not (missing := [index for index, path in paths.items() if not _is_written(path)]):
                continue
            unread = [index for index in missing if index not in crops]
            crops |= zip(unread, map_reading(lambda index: crop(images.read(index)), unread), strict=True)
            batch = torch.stack([crops[index] for index in missing])
            ids = [images.ids[index] for index in missing]
            corrupted = apply_condition(batch.to(device), condition, seed, ids, jpeg=False).cpu()
            files = map_encoding(partial(_encoded, condition.settings.get("jpeg")), corrupted)
            yield from zip([paths[index] for index in missing], files, strict=True)


def _encoded(quality: int | None, pixels: Tensor) -> bytes:
    return jpeg.encode(pixels.expand(3, -1, -1), quality) if quality else _png(as_picture(pixels))


def _tinted_files(
    images: ImageSet, folder: Path, strength: float, indices: Sequence[int]
) -> Iterator[tuple[Path, bytes]]:
    """An `Encoder` for tinted images. With a `strength` of 0, image files are copied unchanged."""
    copied = not strength and isinstance(images.reader, FileReader)
    for index in indices:
        path = folder / (images.ids[index] if copied else _file_name(_in_class_folder(images, index), ".png"))
        if _is_written(path):
            continue
        if copied:
            yield path, images.reader.content(images.sources[index])
        else:
            picture = images.picture(index)
            if strength:
                picture = tint(picture, images.labels[index], len(images.classes), strength)
            yield path, _png(picture)


def _in_class_folder(images: ImageSet, index: int) -> str:
    """An image's place in a split. The id of a file starts with its class, and that of an array's row is a number."""
    image, name = images.ids[index], images.classes[images.labels[index]]
    if isinstance(images.reader, FileReader):
        return image
    if "/" in name or "\\" in name:
        raise RobenchError(f"The class '{name}' cannot be the name of a folder. Rename that class.")
    return f"{name}/{image}"


def _is_written(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0  # a power cut can leave a renamed file empty


def _corrupted_path(out: Path, condition: Condition, image: str) -> Path:
    suffixes = (".JPEG", ".jpg") if "jpeg" in condition.settings else (".png",)
    return out / condition.name / str(condition.severity) / _file_name(image, *suffixes)


def _file_name(image: str, *suffixes: str) -> str:
    """An image's file name. A suffix is added, never replaced, so that a.jpg and a.png stay two files."""
    if any(part.startswith((".", "__")) or not part for part in image.split("/")):
        raise RobenchError(f"'{image}' cannot be a file in a class folder. Rename that class.")
    return image if image.lower().endswith(tuple(suffix.lower() for suffix in suffixes)) else image + suffixes[0]


def _png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=3, icc_profile=None)
    return file.getvalue()


def contact_sheet(rows: Mapping[str, Sequence[Image.Image]], columns: Sequence[str], path: Path) -> None:
    """Save a PNG for checking a built set by eye, with a row of images for each title in `rows`."""
    pitch = TILE + GAP
    sheet = Image.new("RGB", (LABEL_WIDTH + pitch * len(columns), HEADER_HEIGHT + pitch * len(rows)), "white")
    pen = ImageDraw.Draw(sheet)
    fonts = [default_font(), *fallback_fonts("".join([*rows, *columns]))]
    for column, title in enumerate(columns):
        _draw_text(pen, title, fonts, LABEL_WIDTH + column * pitch, HEADER_HEIGHT - 2 * GAP)
    for row, (title, pictures) in enumerate(rows.items()):
        top = HEADER_HEIGHT + row * pitch
        _draw_text(pen, start_of(title, 20), fonts, 2 * GAP, top + TILE / 2)
        for column, picture in enumerate(pictures):
            sheet.paste(ImageOps.fit(picture, (TILE, TILE)), (LABEL_WIDTH + column * pitch, top))
    with atomic(path) as temporary:
        sheet.save(temporary, "PNG")


def _draw_text(pen: ImageDraw.ImageDraw, text: str, fonts: Sequence[Font], left: float, baseline: float) -> None:
    """Draw each character in the first of `fonts` that has it. Pillow has no fallback of its own."""

    def font_file(character: str) -> Path:
        return next((font.path for font in fonts if character in font.characters), fonts[0].path)

    for file, characters in groupby(text, font_file):
        run = "".join(characters)
        font = ImageFont.truetype(file, FONT_SIZE)
        pen.text((left, baseline), run, "black", font, anchor="ls")
        left += font.getlength(run)
