"""Write the files that the manual's examples call yours into the current folder, in about a minute.

The images are the built-in demo's, at 32 px, and the checkpoints are trained on them here.
"""

import csv
import importlib.util
import runpy
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

from robench.data.demo import CLASSES, draw

NET = """from torch import nn


def build(num_classes=10):
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(128, num_classes)),
    )
"""
NIGHT = 0.35  # the brightness that is left


def drawn(split, count):
    pictures = [draw(split, index)[0].resize((32, 32), Image.Resampling.BICUBIC) for index in range(count)]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2) / 255, torch.arange(count) % len(CLASSES)


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * image).round().byte().permute(1, 2, 0).numpy()).save(path)


def write_class_folders(folder, images, labels):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        save(image, Path(folder, CLASSES[label], f"{index:04}.png"))


def write_shots(images, labels):
    """Flat images with a label file, which also says which camera took each."""
    rows = [("file", "label", "camera")]
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        name, camera = f"IMG_{index:04}.png", ("dslr", "night", "phone")[index % 3]
        save(image * (NIGHT if camera == "night" else 1), Path("shots", name))
        rows.append((name, CLASSES[label], camera))
    with Path("shots/labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def train(path, images, labels, steps, seed=0, prepare=lambda batch: batch):
    torch.manual_seed(seed)
    network = runpy.run_path("net.py")["build"]()
    optimizer = torch.optim.Adam(network.parameters(), 0.005)
    for batch in torch.randint(len(images), (steps, 32)):
        optimizer.zero_grad()
        cross_entropy(network(prepare(images[batch])), labels[batch]).backward()
        optimizer.step()
    torch.save(network.state_dict(), path)
    return network.eval()


def write_int8(network, images):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    batches = iter({"x": image[None].numpy()} for image in images)

    class Calibration(CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(network, (images[:1],), "net.onnx", **options)
    quantize_static("net.onnx", "int8.onnx", Calibration())


def noisy(batch, sigma):
    return batch + sigma * torch.randn_like(batch)


def dimmed(batch):
    return batch * torch.empty(len(batch), 1, 1, 1).uniform_(NIGHT, 1)


def main(train_images=1000, photos=200, steps=300):
    if any(Path().iterdir()):
        raise SystemExit("Run this in an empty folder, so that it overwrites nothing.")
    Path("net.py").write_text(NET)
    training, validation = drawn("train", train_images), drawn("val", photos)
    write_class_folders("photos", *validation)
    write_class_folders("my-photos/val", *validation)
    write_class_folders("my-photos/train", *training)
    write_shots(*validation)
    best = train("best.pt", *training, steps)
    train("old.pt", *training, steps, prepare=dimmed)
    train("new.pt", *training, steps, seed=1)
    train("noisy.pt", *training, steps, prepare=lambda batch: noisy(batch, 0.25))
    for seed in range(3):
        train(f"baseline{seed}.pt", *training, steps, seed, lambda batch: (batch - 0.5) / 0.25)
        train(f"ours{seed}.pt", *training, steps, seed, lambda batch: (noisy(batch, 0.2) - 0.5) / 0.25)
    if importlib.util.find_spec("onnxruntime"):
        write_int8(best, training[0][:100])


if __name__ == "__main__":
    main()
