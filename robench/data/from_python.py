"""Data that a Python caller passes in: tensors, a Dataset, a DataLoader or another iterable.

What has indices is fetched by a DataLoader like its owner's, one image to a batch. Anything else is run as it is, and
spooled into a temporary file.

Images are PIL images, or arrays `[C, H, W]`, `[H, W, C]` or `[H, W]`. Labels are class indices or one-hot vectors.

- A `Dataset` is read by index, in this process. Its `classes` are matched to the model's outputs, as folder names are.
  To read it in several processes, put it in a `DataLoader` with `num_workers`. robench's own `workers=` only read files
  and torchvision's `ImageFolder`.
- A `DataLoader` gives the items that its sampler draws, with its `collate_fn`, `worker_init_fn` and `num_workers`. Its
  batch size, `shuffle` and `drop_last` make no difference. If a `collate_fn` or `__getitems__` makes an image depend on
  its batch, the loader is read as an iterable.
- An `IterableDataset`, or any other iterable of pairs or batches, is read a second time to check that it gives the same
  images. If their order changes, they are sorted by content. An iterator, such as a generator, is read once and cannot
  be checked.

These are refused:

- A `Normalize` step. Pass its values as `mean=` and `std=`.
- Random augmentation or random labels. robench first reads 64 items of a Dataset twice, or 2,000 if reading draws
  random numbers, and later compares each image with its first reading.
- A sampler that repeats images, or draws others in each epoch. Pass `loader.dataset`, or a `Subset` of it.
- A `DistributedSampler`. Pass `loader.dataset`, and `shard=True` on every rank.
- Every image twice, as when each worker reads a whole `IterableDataset`. Use `num_workers=0`.
"""

import hashlib
import logging
import operator
import re
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
    default_convert,
)
from torchvision.datasets import DatasetFolder

from robench.core.class_names import refuse_lookalike_names
from robench.core.errors import RobenchError, some
from robench.core.labels import one_hot_indices
from robench.core.progress import progress
from robench.core.user_code import blamed_on
from robench.data.dataset import DataSet
from robench.data.decoding import ROUNDING, checked_pixels, to_rgb
from robench.data.images import ImageSet, Reader
from robench.runtime.seeds import generator_states, seeded

log = logging.getLogger(__name__)

T = TypeVar("T")
CPU = torch.device("cpu")

REREAD_ITEMS = 64
"""This many items are read twice before any work. A random flip escapes that with probability 2 ** -64."""
REREAD_ITEMS_IF_DRAWING = 2000
"""And this many, if reading draws random numbers. A step that is taken on one image in 100 then shows too."""
MIN_IMAGES_TO_JUDGE_REPEATS = 2000
"""From this many images on, a stream that has given each image twice is refused at once, since it may never end."""
RANDOM_TRANSFORM = re.compile(r"Rand|Jitter|Augment|AugMix|GaussianBlur|GaussianNoise|Elastic|Mixup|MixUp|CutMix")
"""Matches the class names of the random transforms of torchvision and timm. They only serve to word a message."""


class PythonSet(DataSet):
    """A data set with one split, "val", made from a Python object."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, tuple | list) and len(data) == 2 and getattr(data[0], "ndim", 0) > 0:
            if len(data[0]) != len(data[1]):
                raise RobenchError(f"There are {len(data[0])} images but {len(data[1])} labels.")
            with blamed_on("Turning the data into tensors"):
                data = TensorDataset(*map(_as_tensor, data))
        if not _has_indices(data) and not isinstance(data, Iterable):
            raise RobenchError(
                f"The data cannot be of type {type(data).__name__}. "
                "Pass a name, a path, (images, labels), a Dataset or a DataLoader."
            )
        self._data = data
        named_after = data.dataset if isinstance(data, DataLoader) else data
        self.name = "tensors" if isinstance(named_after, TensorDataset) else type(named_after).__name__

    @property
    def splits(self) -> list[str]:
        return ["val"]

    @property
    def allows_workers(self) -> bool:
        return isinstance(self._reader, _Fetcher) and self._reader.allows_workers

    @cached_property
    def _reader(self) -> "_Tensors | _Fetcher | _Spool":
        data = self._data
        if isinstance(data, Sized) and _has_indices(data) and not len(data):
            raise RobenchError("The data has no images.")
        if type(data) is TensorDataset:
            return _Tensors(*_as_pair(data.tensors))
        if isinstance(data, DataLoader):
            return _open_loader(data)
        if _has_indices(data) and not (isinstance(data, list | tuple) and _is_batch(_as_pair(data[0])[0])):
            return _Fetcher(data, range(len(data))).survey()
        spool = _Spool(data)
        # What `iter(loader)` gives cannot be read again, but the Dataset behind it can.
        is_of_a_plain_loader = getattr(data, "_collate_fn", None) is default_collate and _has_indices(data._dataset)
        if is_of_a_plain_loader and not getattr(data, "_worker_init_fn", None):
            _Fetcher(data._dataset, range(len(data._dataset))).refuse_random_items()
        return spool

    def _open(self, split: str) -> ImageSet:
        reader = self._reader
        labels = np.array(reader.labels, dtype=np.int64)
        # Class names, if there are any, are matched to a model's outputs in the same way as folder names are.
        names = _class_names(self._data) if reader.keeps_labels else []
        has_names = bool(len(names) > labels.max())
        if has_names:
            refuse_lookalike_names(names, f"This {self.name}")
            indexed = names == [str(index) for index in range(len(names))]
        else:
            present, labels = np.unique(labels, return_inverse=True)
            names = [str(label) for label in present]
            indexed = True
        return ImageSet(
            ids=[str(index) for index in range(len(labels))],
            labels=labels,
            classes=tuple(names),
            sources=range(len(labels)),
            reader=reader,
            indexed=indexed,
            all_classes=has_names,
            thread_safe=not isinstance(reader, _Fetcher) or reader.workers > 0,
        )


def _has_indices(data: Any) -> bool:
    return isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)


def _class_names(data: Any) -> list[str]:
    """The class names in the order of the Dataset's own labels, or an empty list if it has none."""
    while isinstance(data, Subset | ConcatDataset | DataLoader):
        parts = data.datasets if isinstance(data, ConcatDataset) else [data.dataset]
        if len({tuple(getattr(part, "classes", ())) for part in parts}) > 1:
            raise RobenchError("The joined data sets have different classes, so their labels mean different things.")
        data = parts[0]
    names = [str(name) for name in getattr(data, "wnids", None) or getattr(data, "classes", ())]
    positions = getattr(data, "class_to_idx", None)
    if isinstance(positions, dict) and set(positions) == set(names):
        if sorted(positions.values()) != list(range(len(names))):  # mapped to a model's outputs already
            return []
        names.sort(key=positions.__getitem__)
    return [] if len(set(names)) < len(names) or getattr(data, "target_transform", None) else names


class _Tensors(Reader):
    """Images and labels that are in memory already."""

    keeps_labels = False

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self._images = images.detach().cpu()  # one copy from a GPU, and not one for each image
        self.labels = list(map(_class_index, labels.detach().cpu().double().numpy()))

    def read(self, source: int) -> Tensor:
        return checked_pixels(_channels_first(self._images[source]))

    def content(self, source: int) -> bytes:
        return _image_bytes(self.read(source))


def _open_loader(loader: DataLoader) -> "_Fetcher | _Spool":
    """Fetch by index if that gives the images of the loader's own batches, and else spool those."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise RobenchError(
            "The DataLoader has a DistributedSampler, which gives each rank only a part of the images.\n"
            "Pass loader.dataset instead. With shard=True on every rank, robench shares the work itself."
        )
    only_batches_items = (
        all(getattr(type(loader), name) is getattr(DataLoader, name) for name in ("__iter__", "_get_iterator"))
        and loader.batch_sampler is not None  # without one, the Dataset's items may be batches
        and _has_indices(loader.dataset)
    )
    if not only_batches_items or (batches := _one_epoch(loader, seed=0)) is None:
        return _Spool(loader)
    indices = sorted(chain(*batches))
    if len(set(indices)) < len(indices) or sorted(chain(*_one_epoch(loader, seed=1) or ())) != indices:
        name = type(sampler if loader.batch_size else loader.batch_sampler).__name__
        raise RobenchError(
            f"The DataLoader's {name} repeats images, or draws other ones in each epoch.\n"
            "Pass loader.dataset, or a Subset of it. `limit=` takes a sample that can be repeated."
        )
    if not indices:
        raise RobenchError("The data has no images.")
    fetcher = _Fetcher(loader.dataset, indices, loader)
    if loader.collate_fn is default_collate and not _reads_whole_batches(loader.dataset):
        return fetcher.survey()
    try:
        return fetcher.survey(batches)
    except _Unrepeatable:
        raise
    except RobenchError as error:  # if the data is at fault, and not the lack of a whole batch, it will fail again
        log.debug("The DataLoader is read as an iterable. %s", error)
    del fetcher  # which stops its workers
    return _Spool(loader)


def _one_epoch(loader: DataLoader, seed: int) -> list[list[int]] | None:
    """The indices of each batch, even of one that `drop_last` drops. None if the sampler gives other keys."""
    with seeded(seed, CPU), blamed_on("The DataLoader's sampler"):
        if size := loader.batch_size:
            keys = list(loader.sampler)
            batches = [keys[start : start + size] for start in range(0, len(keys), size)]
        else:
            batches = [list(batch) for batch in loader.batch_sampler or ()]
    try:
        return [list(map(operator.index, batch)) for batch in batches]
    except TypeError:
        return None


def _reads_whole_batches(dataset: Any) -> bool:
    return _reads_whole_batches(dataset.dataset) if type(dataset) is Subset else hasattr(dataset, "__getitems__")


class _Item(NamedTuple):
    """One checked image. It holds no tensor, which a worker could only send through scarce shared memory."""

    pixels: Image.Image | np.ndarray
    label: int
    checksum: str

    @property
    def image(self) -> Image.Image | Tensor:
        return torch.from_numpy(self.pixels) if isinstance(self.pixels, np.ndarray) else self.pixels


class _Fetched(NamedTuple):
    """One batch, with what was seen where it was made."""

    items: list[_Item]
    has_drawn: bool
    """Whether reading it drew from a global generator."""
    keeps_labels: bool
    """Whether the collate function left the Dataset's labels as they were."""
    is_on_cpu: bool


class _CheckingCollate:
    """Runs the owner's collate function, if there is one, and checks the images. It may run in a worker."""

    def __init__(self, collate: Callable[[Any], Any] | None, dataset: Any) -> None:
        self._collate = collate
        self._advice = _advice_on_normalising(dataset)
        self._calls = 0
        self._generators: list[object] = []

    def __call__(self, items: Any) -> _Fetched | RobenchError:
        try:
            return self._checked(items)
        except RobenchError as error:  # raised in a worker, it would come back buried in a traceback
            return error

    def _checked(self, items: Any) -> _Fetched:
        is_collated = isinstance(items, tuple | list) and getattr(items[0], "ndim", 0) == 4  # by `__getitems__`
        if self._collate:
            own_labels = [_own_label(item) for item in items]
            pairs = _pairs_in(self._collate(items))
        else:
            pairs = _pairs_in(items) if is_collated else list(map(_as_pair, items))
        checked = []
        for image, label in pairs:
            image = _checked_image(image, self._advice)
            pixels = image.numpy() if isinstance(image, Tensor) else image.copy()
            checked.append(_Item(pixels, _class_index(_plain(label)), hashlib.sha256(_image_bytes(image)).hexdigest()))
        before = self._generators
        self._calls += 1
        if self._calls <= REREAD_ITEMS:
            self._generators = generator_states(CPU)
        return _Fetched(
            checked,
            has_drawn=bool(before) and before != self._generators,
            keeps_labels=not self._collate or own_labels == [item.label for item in checked],
            is_on_cpu=all(getattr(part, "is_cpu", True) for pair in pairs for part in pair),
        )


class _Unrepeatable(RobenchError):
    """The data gave another image or label than before."""


class _Fetcher(Reader):
    """The items of a Dataset at `indices`, through a DataLoader with the settings of its `owner`.

    Each image is compared with its first reading, so what is scored is what the data's digest describes.
    """

    def __init__(self, dataset: Any, indices: Sequence[int], owner: DataLoader | None = None) -> None:
        self.workers = 0 if owner is None else owner.num_workers
        self.keeps_labels = True
        self.allows_workers = False
        self._dataset = dataset
        self._indices = indices
        self._owner = owner
        self._checksums: dict[int, str] = {}
        self._labels: dict[int, int] = {}
        self._has_drawn = False
        self._is_on_cpu = True
        self._fetches = 0
        self._lock = threading.Lock() if self.workers else None
        self._requests: list[Any] = []
        # The default one only stacks, and cannot take PIL images.
        self._collate = owner.collate_fn if owner is not None and owner.collate_fn is not default_collate else None
        of_workers = ("worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout")
        self._loader = DataLoader(
            dataset,
            batch_sampler=self._requests,
            collate_fn=_CheckingCollate(self._collate, dataset),
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            generator=torch.Generator(),  # or the loader would draw from the global one
            **{name: getattr(owner, name) for name in of_workers if self.workers},
        )

    @property
    def labels(self) -> list[int]:
        return [self._labels[index] for index in self._indices]

    def read(self, source: int) -> Image.Image | Tensor:
        return self.map(lambda image: image, [source])[0]

    def map(self, function: Callable[[Image.Image | Tensor], T], sources: Sequence[int]) -> list[T]:
        return self._alone([self._indices[source] for source in sources], lambda item: function(item.image))

    def content(self, source: int) -> bytes:
        return _image_bytes(self.read(source))

    def checksums(self, sources: Sequence[int]) -> list[str]:
        indices = [self._indices[source] for source in sources]
        self._read_through([index for index in indices if index not in self._checksums])
        return [self._checksums[index] for index in indices]

    def survey(self, batches: Sequence[Sequence[int]] = ()) -> "_Fetcher":
        """Learn every label. With `batches`, it is an error if an image is another in its batch than alone.

        A Dataset's `targets` may not reflect its `__getitem__`, so the items are read, except those of an ImageFolder.
        """
        self.refuse_random_items()
        listed = None if self._collate or self._loader.worker_init_fn else _labels_of_image_folder(self._dataset)
        if batches:
            self._compare_with(batches)
        elif listed is None:
            self._read_through(self._indices)
        else:
            self._labels = {index: _class_index(listed[index]) for index in self._indices}
            self.allows_workers = self._owner is None and self._is_on_cpu
        return self

    def refuse_random_items(self) -> None:
        for count in (REREAD_ITEMS, REREAD_ITEMS_IF_DRAWING):
            spread = [self._indices[place] for place in np.linspace(0, len(self._indices) - 1, count).astype(int)]
            self._alone(spread + spread[::-1], lambda _: None)
            if not self._has_drawn:
                return

    def _read_through(self, indices: Sequence[int]) -> None:
        if indices:
            with progress(len(indices), "reading", "image") as bar:
                self._alone(indices, lambda _: bar.update())

    def _compare_with(self, batches: Sequence[Sequence[int]]) -> None:
        at_once = max(1, self.workers)
        with progress(len(self._indices), "reading", "image") as bar:
            for start in range(0, len(batches), at_once):
                group = batches[start : start + at_once]
                together = [item for items in self._fetch(group, lambda _, items: items) for item in items]
                alone = self._alone([index for batch in group for index in batch], lambda item: item)
                if len(together) != len(alone) or not all(map(_agree, together, alone)):
                    raise RobenchError("An image depends on the others in its batch.")
                bar.update(len(alone))

    def _alone(self, indices: Sequence[int], function: Callable[[_Item], T]) -> list[T]:
        """Apply `function` to each item, fetched as a batch of one."""

        def checked(request: Sequence[int], items: list[_Item]) -> T:
            if len(items) != 1:
                raise RobenchError(f"Item {request[0]} of the data gives {len(items)} images, and not one.")
            if self._checksums.setdefault(request[0], items[0].checksum) != items[0].checksum:
                raise _random_data_error(self._dataset, ", or its workers share an open file" if self.workers else "")
            if self._labels.setdefault(request[0], items[0].label) != items[0].label:
                raise _Unrepeatable(
                    "The data gives other labels each time it is read, as with label noise.\n"
                    "A result on them could not be repeated or compared. Use the true labels."
                )
            return function(items[0])

        return self._fetch([[index] for index in indices], checked)

    def _fetch(self, requests: Sequence[Sequence[int]], function: Callable[[Sequence[int], list[_Item]], T]) -> list[T]:
        """Apply `function` to each batch of indices and its items, as they arrive."""
        self._fetches += 1
        values = []
        with self._lock or seeded(self._fetches, CPU):  # workers have generators of their own
            self._requests[:] = requests
            with blamed_on("Starting the DataLoader"):
                arriving = iter(self._loader)
            for request in requests:
                with blamed_on(f"Item {some(request)} of the data"):
                    batch = _next_batch(arriving)
                self._has_drawn |= batch.has_drawn
                self._is_on_cpu &= batch.is_on_cpu
                self.keeps_labels &= batch.keeps_labels
                values.append(function(request, batch.items))
        return values


def _next_batch(batches: Iterator[Any]) -> _Fetched:
    try:
        batch = next(batches)
    except Exception as error:
        text = str(error.args[0]) if error.args else ""
        if not re.match(r"Caught \w+ in DataLoader worker", text):
            raise
        raise RobenchError(f"A worker of the DataLoader failed with {text.strip().splitlines()[-1][:200]}") from error
    if isinstance(batch, RobenchError):
        raise batch
    return batch


def _agree(first: _Item, second: _Item) -> bool:
    """Whether they are the same, but for the rounding of a batched operation."""
    if first.label != second.label or first.checksum == second.checksum:
        return first.label == second.label
    pixels, others = np.asarray(first.pixels), np.asarray(second.pixels)
    return pixels.shape == others.shape and np.allclose(pixels, others, rtol=0, atol=ROUNDING)


def _labels_of_image_folder(dataset: Any) -> list[Any] | None:
    """The labels of torchvision's ImageFolder, or of a Subset of it, without decoding an image. Else None."""
    if type(dataset) is Subset:
        labels = _labels_of_image_folder(dataset.dataset)
        return None if labels is None else [labels[index] for index in dataset.indices]
    if type(dataset).__getitem__ is not DatasetFolder.__getitem__ or _reads_whole_batches(dataset):
        return None
    return None if dataset.target_transform is not None else [label for _, label in dataset.samples]


@dataclass(frozen=True)
class _Spooled:
    """One image of a stream, and where its pixels lie in the temporary file."""

    checksum: bytes
    """Of the pixels and the label."""
    label: int
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_pil: bool


class _Spool(Reader):
    """The images of an iterable of (image, label) pairs, or of batches of them, kept in a temporary file.

    It is read twice, unless it is an iterator, which cannot be. The images keep their order if it is the same both
    times. Otherwise they are sorted by their content, so that shuffling makes no difference.
    """

    def __init__(self, stream: Iterable[Any]) -> None:
        self._stream = stream
        self.keeps_labels = getattr(stream, "collate_fn", default_collate) in (default_collate, default_convert)
        with tempfile.TemporaryFile() as file:
            self._images = self._store(file)
            file.flush()
            self._pixels = np.memmap(file, mode="r")  # the mapping outlives the file's name and handle
        first = [image.checksum for image in self._images]
        second = None if isinstance(stream, Iterator) else [checksum for _, _, checksum in self._iterate(seed=1)]
        if second is not None and sorted(first) != sorted(second):
            mixes = "" if self.keeps_labels else " or mixes the images of a batch"
            raise _random_data_error(stream, f", or it is shuffled and drops its last batch{mixes}")
        if first != second:
            self._images.sort(key=lambda image: image.checksum)
        self.labels = [image.label for image in self._images]

    def read(self, source: int) -> Image.Image | Tensor:
        stored = self._images[source]
        pixels = np.ndarray(stored.shape, stored.dtype, self._pixels, stored.start).copy()
        return Image.fromarray(pixels) if stored.is_pil else torch.from_numpy(pixels)

    def content(self, source: int) -> bytes:
        return _image_bytes(self.read(source))

    def _store(self, file: Any) -> list[_Spooled]:
        """Write every image's pixels to `file`."""
        room = shutil.disk_usage(tempfile.gettempdir()).free / 2
        images: list[_Spooled] = []
        distinct = set()
        for image, label, checksum in self._iterate(seed=0):
            pixels = np.asarray(image)
            is_pil = isinstance(image, Image.Image)
            images.append(_Spooled(checksum, label, file.tell(), pixels.shape, pixels.dtype, is_pil))
            distinct.add(checksum)
            if file.tell() + pixels.nbytes > room:
                raise RobenchError(
                    f"After {len(images):,} images, the data fills half of the free space in {tempfile.gettempdir()}.\n"
                    "If it has no end, pass a finite part of it. Otherwise set TMPDIR to a larger disk."
                )
            file.write(pixels.tobytes())
            if len(images) >= max(MIN_IMAGES_TO_JUDGE_REPEATS, 2 * len(distinct)):
                break
        if not images:
            used_up = " An iterator can be read only once." if isinstance(self._stream, Iterator) else ""
            raise RobenchError(f"The data has no images.{used_up}")
        if len(images) >= 2 * len(distinct):
            raise RobenchError(
                f"The data repeats itself: of {len(images):,} images, only {len(distinct):,} differ.\n"
                "Each worker of a DataLoader reads all of an IterableDataset, unless it is sharded. Pass one epoch of "
                "the data, with num_workers=0."
            )
        return images

    def _iterate(self, seed: int) -> Iterator[tuple[Image.Image | Tensor, int, bytes]]:
        """Run the stream once under `seed`, and yield each image with its label and their checksum."""
        advice = _advice_on_normalising(self._stream)
        with seeded(seed, CPU), progress(None, "reading", "image") as bar, blamed_on("The data"):
            for batch in self._stream:
                for image, label in _pairs_in(batch):
                    image, label = _checked_image(image, advice), _plain(label)
                    checksum = hashlib.sha256(_image_bytes(image) + repr(label).encode()).digest()
                    yield image, _class_index(label), checksum
                    bar.update()


def _as_pair(item: Any) -> tuple[Any, Any]:
    """The image and the label of an item or a batch. Anything after them is ignored."""
    if not isinstance(item, tuple | list) or len(item) < 2 or isinstance(item[1], str):
        raise RobenchError("Each item of the data must be a pair of an image and a class index.")
    return item[0], item[1]


def _is_batch(images: Any) -> bool:
    return isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4


def _pairs_in(batch: Any) -> list[tuple[Any, Any]]:
    """Each image of a batch with its label, or the one pair of a single image."""
    images, labels = _as_pair(batch)
    if not _is_batch(images):
        return [(images, labels)]
    if len(images) != len(labels):
        raise RobenchError(f"A batch of the data has {len(images)} images but {len(labels)} labels.")
    if isinstance(images, Tensor):  # one copy from a GPU, and not one for each image
        images = images.detach().cpu()
        labels = labels.cpu() if isinstance(labels, Tensor) else labels
    return list(zip(images, labels, strict=True))


def _plain(label: Any) -> Any:
    """A label as a Python number, or a list of them."""
    return label if type(label) is int else torch.as_tensor(label).tolist()


def _own_label(item: Any) -> Any:
    label = item[1] if isinstance(item, tuple | list) and len(item) > 1 else None
    return label.tolist() if isinstance(label, Tensor | np.ndarray) else label


def _class_index(label: Any) -> int:
    """The class in a number, in a vector of one number as MedMNIST has them, or in a one-hot vector."""
    values = np.asarray(label)
    if values.ndim == 1 and (indices := one_hot_indices(values[None])) is not None:
        return int(indices[0])
    if values.ndim > 1 or values.size != 1 or not float(values.item()).is_integer() or values.item() < 0:
        raise RobenchError("Each image needs one label: a class index from 0, or a one-hot vector.")
    return int(values.item())


def _checked_image(image: Any, advice: str | None) -> Image.Image | Tensor:
    if isinstance(image, Image.Image):
        return to_rgb(image)
    return checked_pixels(_channels_first(_as_tensor(image)), advice)


def _as_tensor(values: Any) -> Tensor:
    """torch cannot take an array whose axes run backwards, as after `[..., ::-1]`."""
    return torch.as_tensor(np.ascontiguousarray(values) if isinstance(values, np.ndarray) else values)


def _channels_first(image: Tensor) -> Tensor:
    """[H, W] or [H, W, C] as [C, H, W]. A shape that is that already stays, as torch's convention has it."""
    if image.ndim == 2:
        return image[None]
    is_channels_last = image.ndim == 3 and image.shape[0] not in (1, 3) and image.shape[2] in (1, 3)
    return image.permute(2, 0, 1).contiguous() if is_channels_last else image


def _image_bytes(image: Image.Image | Tensor) -> bytes:
    """The shape, type and pixels of a checked image. Stored results are found by their checksum."""
    pixels = np.asarray(image)
    return f"{pixels.shape}{pixels.dtype}".encode() + pixels.tobytes()


def _advice_on_normalising(data: object) -> str | None:
    """What to say of pixels that are out of range, if the data has a Normalize step."""

    def as_list(values: Any) -> str:
        return str([float(f"{value:.6g}") for value in torch.as_tensor(values).flatten().tolist()])

    for transform in _transforms_of(data):
        if type(transform).__name__ == "Normalize" and hasattr(transform, "std"):
            return (
                "They are normalised, and attacks and corruptions need plain pixels. Take Normalize out of the data's "
                f"transform, and pass mean={as_list(transform.mean)}, std={as_list(transform.std)} instead."
            )
    return None


def _random_data_error(data: object, other_cause: str) -> RobenchError:
    """The error for data that gives other images when it is read again. It names the random transforms, if it can."""
    names = [type(transform).__name__ for transform in _transforms_of(data)]
    random = list(dict.fromkeys(filter(RANDOM_TRANSFORM.search, names)))
    return _Unrepeatable(
        "The data gives other images each time it is read: it has random augmentation"
        f"{f' ({some(random)})' if random else other_cause}.\n"
        "A result on them could not be repeated or compared. Use the evaluation transform, without random steps."
    )


def _transforms_of(data: object, depth: int = 0) -> Iterator[Any]:
    """Yield `data` and what it wraps: a loader's Dataset, a Dataset's transform, and the steps of a Compose."""
    yield data
    if depth > 8:  # objects may refer to each other
        return
    for name in ("loader", "dataset", "datasets", "transform", "transforms"):
        inner = getattr(data, name, None)
        for each in inner if isinstance(inner, list | tuple) and name.endswith("s") else [inner]:
            if each is not None:
                yield from _transforms_of(each, depth + 1)
