"""A DataLoader or another iterable as the data."""

import itertools

import pytest
import torch
from torch.utils import data as D
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

import robench
from robench import RobenchError
from robench.data import streams
from robench.data.memory import MemorySet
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
    return MemorySet(data).split("val").digest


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


def test_the_labels_of_an_image_folder_are_read_without_its_images(photos):
    decoded = []
    folder = ImageFolder(photos / "val", lambda image: decoded.append(1) or torch.zeros(3, 2, 2))
    chosen = list(range(len(folder)))[::-1] * 200
    labels = MemorySet(D.Subset(folder, chosen)).split("val").labels
    assert len(decoded) < len(chosen) / 2
    assert list(labels[:8]) == [folder[index][1] for index in chosen[:8]]
    folder.target_transform = lambda label: 3 - label
    assert list(MemorySet(folder).split("val").labels) == [label for _, label in folder]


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

        return MemorySet(D.DataLoader(folder, 4, collate_fn=collate)).classes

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
        (lambda: 3, "cannot be of type int"),
    ],
)
def test_data_that_is_no_fixed_set_of_images_is_refused(make, message, monkeypatch):
    monkeypatch.setattr(streams, "MIN_IMAGES_TO_JUDGE_REPEATS", 50)
    with pytest.raises(RobenchError, match=message):
        robench.evaluate(NETWORK, make())
