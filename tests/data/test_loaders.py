"""A DataLoader or another iterable as the data."""

import gc
import itertools
import multiprocessing
import os
import time
from pathlib import Path

import pytest
import torch
from torch.utils import data as D
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import robench
from robench import RobenchError
from robench.data import from_python
from robench.data.batches import load_batch
from robench.data.from_python import PythonSet
from tests.helpers import labelled_by, small_cnn

NETWORK = small_cnn()
IMAGES, LABELS = labelled_by(NETWORK, 20)
LABELS[::4] = (LABELS[::4] + 1) % 4  # so 15 of 20 are correct
PAIRS = D.TensorDataset(IMAGES, LABELS)


class Stream(D.IterableDataset):
    def __init__(self, shuffle=False, transform=lambda image: image):
        self.shuffle, self.transform = shuffle, transform

    def __iter__(self):
        order = torch.randperm(20) if self.shuffle else range(20)
        return ((self.transform(IMAGES[index]), int(LABELS[index])) for index in order)


class Inverting(D.DataLoader):
    def __iter__(self):
        return ((1 - images, labels) for images, labels in super().__iter__())


class Changed(D.Dataset):
    def __init__(self, image=lambda image: image, label=lambda label: label):
        self.image, self.label = image, label

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.image(IMAGES[index]), self.label(LABELS[index])


def digest_of(data):
    return PythonSet(data).split("val").digest


def test_batching_and_shuffling_a_dataset_change_no_result():
    expected = robench.attack(NETWORK, (IMAGES, LABELS), "pgd", eps="1/255", steps=2, limit=8)
    for loader in (D.DataLoader(PAIRS, 3), D.DataLoader(PAIRS, 7, shuffle=True, drop_last=True)):
        assert list(robench.attack(NETWORK, loader, "pgd", eps="1/255", steps=2, limit=8)["key"]) == list(
            expected["key"]
        )


@pytest.mark.parametrize(
    "make",
    [
        Stream,
        lambda: list(D.DataLoader(PAIRS, 6)),
        lambda: Changed(label=lambda label: label.view(1).numpy()),
        lambda: D.DataLoader(Stream(shuffle=True), 6),
        lambda: zip(IMAGES.numpy(), LABELS.numpy(), strict=True),
        lambda: iter(D.DataLoader(PAIRS, 6, shuffle=True)),
        lambda: Inverting(D.TensorDataset(1 - IMAGES, LABELS), 6, shuffle=True),
        lambda: D.DataLoader(
            [{"x": image, "y": label} for image, label in PAIRS],
            6,
            collate_fn=lambda b: [*D.default_collate(b).values()],
        ),
    ],
)
def test_what_the_loader_yields_is_scored(make):
    assert robench.evaluate(NETWORK, make())[["correct", "n"]].values.tolist() == [[15, 20]]


def test_a_stream_keeps_its_order_unless_it_is_shuffled_and_leaves_the_callers_generator_alone():
    state = torch.get_rng_state()
    assert digest_of(Stream()) == digest_of(PAIRS)
    assert digest_of(Stream(shuffle=True)) == digest_of(iter(Stream())) != digest_of(PAIRS)
    assert digest_of(D.DataLoader(PAIRS, shuffle=True)) == digest_of(PAIRS)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_dataset_may_write_each_image_into_one_buffer():
    buffer, as_bytes = torch.empty_like(IMAGES[0], dtype=torch.uint8), (255 * IMAGES).byte()
    expected = robench.evaluate(NETWORK, (as_bytes, LABELS))["correct"][0]
    assert robench.evaluate(NETWORK, Changed(lambda image: buffer.copy_(255 * image)))["correct"][0] == expected > 10


def test_a_collate_function_that_uses_the_whole_batch_gets_the_loaders_own_batches():
    def centred(items):
        images, labels = D.default_collate(items)
        return (images - images.mean(dim=0) + 0.5).clamp(0, 1), labels

    loader = D.DataLoader(PAIRS, 10, collate_fn=centred)
    assert digest_of(loader) == digest_of([torch.cat(parts) for parts in zip(*loader, strict=True)])


class InvertedByTheBatch(Changed):
    def __getitems__(self, indices):
        return [(1 - image, label) for image, label in map(self.__getitem__, indices)]


class Collating(Changed):
    def __getitems__(self, indices):
        return IMAGES[indices], LABELS[indices]


def switch_on(_):
    D.get_worker_info().dataset.image = torch.clone


@pytest.mark.parametrize(
    "make",
    [
        lambda: InvertedByTheBatch(lambda image: 1 - image),
        lambda: D.DataLoader(D.Subset(InvertedByTheBatch(lambda image: 1 - image), range(20)), 7, shuffle=True),
        Collating,
        lambda: D.DataLoader(Collating(None), 6, collate_fn=lambda batch: batch),
        lambda: D.DataLoader(Changed(None), 6, shuffle=True, num_workers=2, worker_init_fn=switch_on),
        lambda: D.DataLoader(Changed(torch.zeros_like), 6, num_workers=1, worker_init_fn=switch_on),
        lambda: D.DataLoader(PAIRS, 10, collate_fn=lambda items: [each.squeeze() for each in D.default_collate(items)]),
        lambda: D.DataLoader({str(index): PAIRS[index] for index in range(20)}, 6, sampler=list(map(str, range(20)))),
    ],
)
def test_the_images_are_those_that_torchs_loader_gives(make):
    images = PythonSet(make()).split("val")
    torch.testing.assert_close(load_batch(images, torch.clone, range(20)), IMAGES)
    torch.testing.assert_close(load_batch(images, torch.clone, [17, 2]), IMAGES[[17, 2]])
    assert images.labels.tolist() == LABELS.tolist()


def test_one_batch_among_many_that_is_treated_as_a_whole_is_noticed():
    pixels = torch.rand(400, 3, 2, 2) / 2
    pixels[201] *= 2

    def dimmed_if_bright(items):
        images, labels = D.default_collate(items)
        return images / 2 if images.max() > 0.5 else images, labels

    loader = D.DataLoader(D.TensorDataset(pixels, torch.arange(400) % 4), 4, collate_fn=dimmed_if_bright)
    assert digest_of(loader) == digest_of([torch.cat(parts) for parts in zip(*loader, strict=True)])


def test_a_collate_function_may_drop_items():
    def without_gaps(items):
        return D.default_collate([item for item in items if item])

    loader = D.DataLoader([None, *PAIRS], 7, collate_fn=without_gaps)
    assert digest_of(loader) == digest_of(PAIRS)


class OpenFile(Changed):
    """Forked processes would share its position in the file."""

    def __init__(self):
        Path("images.bin").write_bytes(IMAGES.numpy().tobytes() * 2)
        self.file = os.open("images.bin", os.O_RDONLY)

    def __getitem__(self, index):
        os.lseek(self.file, index * IMAGES[0].nbytes, os.SEEK_SET)
        time.sleep(0.001)
        content = bytearray(os.read(self.file, IMAGES[0].nbytes))
        return torch.frombuffer(content, dtype=torch.float32).view_as(IMAGES[0]), LABELS[index]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, D.DataLoader])
def test_a_dataset_is_not_forked_unless_its_owner_does_so(wrap, monkeypatch):
    monkeypatch.setenv("ROBENCH_CPUS", "32")
    assert robench.evaluate(NETWORK, wrap(OpenFile()), batch_size=2)["correct"][0] == 15


def test_the_owners_workers_are_started_once_and_stopped():
    def note_start(worker):
        Path(f"worker-{os.getpid()}").touch()

    before = set(multiprocessing.active_children())
    loader = D.DataLoader(Changed(), 5, num_workers=2, worker_init_fn=note_start)
    assert robench.attack(NETWORK, loader, "fgsm", batch_size=4)["correct"][0] == 15
    gc.collect()
    assert len(list(Path().glob("worker-*"))) == 2 and set(multiprocessing.active_children()) <= before


def test_an_image_that_changes_after_the_first_checks_stops_the_measurement():
    dataset = Changed()
    images = PythonSet(dataset).split("val")
    dataset.image = lambda image: image.flip(2)
    with pytest.raises(RobenchError, match="other images each time"):
        images.read(3)


def test_the_labels_of_an_image_folder_are_read_without_its_images(photos):
    decoded = []
    folder = ImageFolder(photos / "val", lambda image: decoded.append(1) or torch.zeros(3, 2, 2))
    chosen = list(range(len(folder)))[::-1] * 200
    labels = PythonSet(D.Subset(folder, chosen)).split("val").labels
    assert len(decoded) < len(chosen) / 2
    assert list(labels[:8]) == [folder[index][1] for index in chosen[:8]]
    folder.target_transform = lambda label: 3 - label
    assert list(PythonSet(folder).split("val").labels) == [label for _, label in folder]


def test_a_sampler_chooses_the_images():
    held_out = [12, 0, 5, 4]
    for loader in (
        D.DataLoader(PAIRS, 3, sampler=D.SubsetRandomSampler(held_out)),
        D.DataLoader(PAIRS, batch_sampler=[held_out[:2], held_out[2:]]),
    ):
        assert robench.evaluate(NETWORK, loader)[["correct", "n"]].values.tolist() == [[1, 4]]


def test_class_names_hold_unless_the_collate_function_changes_the_labels(photos):
    folder = ImageFolder(photos / "val", T.ToTensor())

    def classes(change):
        def collate(items):
            images, labels = D.default_collate(items)
            return images, change(labels)

        return PythonSet(D.DataLoader(folder, 4, collate_fn=collate)).classes

    assert classes(lambda labels: labels) == tuple(folder.classes)
    assert classes(lambda labels: 3 - labels) == ("0", "1", "2", "3")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (T.RandomHorizontalFlip(), r"random augmentation \(RandomHorizontalFlip\)"),
        (lambda image: image * torch.rand(()), "random augmentation"),
        (T.Normalize((0.485, 0.456, 0.406), (0.2, 0.2, 0.2)), r"Normalize .* mean=\[0.485, 0.456, 0.406\], std=\[0.2,"),
        (lambda image: (image - 0.5) / 0.25, "normalised"),
        (lambda image: image * 255, "Divide them by 255"),
    ],
)
def test_a_transform_that_is_unfit_for_evaluation_is_named(photos, step, message):
    folder = ImageFolder(photos / "val", T.Compose([T.ToTensor(), step]))
    for data in (folder, D.DataLoader(folder, 4, shuffle=True), D.DataLoader(Stream(transform=step), 4)):
        with pytest.raises(RobenchError, match=message):
            robench.evaluate(NETWORK, data)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: D.DataLoader(PAIRS, sampler=D.WeightedRandomSampler([1] * 20, 20)), "WeightedRandomSampler repeats"),
        (lambda: D.DataLoader(PAIRS, sampler=D.RandomSampler(PAIRS, num_samples=5)), "other ones in each epoch"),
        (lambda: D.DataLoader(PAIRS, sampler=D.DistributedSampler(PAIRS, 2, 0)), "only a part"),
        (lambda: D.DataLoader(Stream(shuffle=True), 6, drop_last=True), "drops its last batch"),
        (lambda: D.DataLoader(Stream(), 6, num_workers=2), "of 40 images, only 20 differ"),
        (lambda: itertools.cycle(Stream()), "repeats itself"),
        (lambda: iter(()), "only once"),
        (lambda: iter([{"image": IMAGES[0]}]), "pair of an image and a class"),
        (lambda: Changed(T.RandomInvert(p=0.004)), "random augmentation"),
        (lambda: iter(D.DataLoader(Changed(T.RandomHorizontalFlip()), 6)), "random augmentation"),
        (lambda: Changed(label=lambda label: torch.randint(4, ())), "other labels each time"),
        (lambda: D.DataLoader(Changed(T.RandomInvert(p=0.004)), num_workers=1), "random augmentation"),
        (lambda: D.DataLoader(Changed(lambda _: 1 / 0), num_workers=1), "failed with ZeroDivisionError: division by"),
        (lambda: D.DataLoader(Changed(lambda image: image * 255), num_workers=1), "^Pixels must lie in"),
        (
            lambda: D.DataLoader(PAIRS, 5, True, collate_fn=lambda b: (sum(D.default_collate(b)[0])[None] / 5, [0])),
            "mixes",
        ),
        (lambda: 3, "cannot be of type int"),
    ],
)
def test_data_that_is_no_fixed_set_of_images_is_refused(make, message, monkeypatch):
    monkeypatch.setattr(from_python, "MIN_IMAGES_TO_JUDGE_REPEATS", 50)
    with pytest.raises(RobenchError, match=message):
        robench.evaluate(NETWORK, make())
