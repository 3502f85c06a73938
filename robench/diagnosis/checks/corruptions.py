"""Each corruption on a batch, against one image at a time on the CPU. JPEG against libjpeg."""

from collections.abc import Iterator
from functools import partial

import torch

from robench.core.condition import CORRUPTION_SUITE, SEVERITIES
from robench.corruptions import apply, jpeg
from robench.corruptions.definition import CORRUPTIONS
from robench.diagnosis.check import CHECKS, Deviation, DeviceCheck
from robench.diagnosis.examples import pictures

SIDES = {"imagenet-c": 224, "tiny-imagenet-c": 64, "cifar-10-c": 32}
IDS = ("a", "b", "c")
MAX_SHARE_ROUNDED_OTHERWISE = 0.002
"""The share of pixels that may depend on the batch size, by which a GPU chooses kernels for FFTs and products."""


def _corruption(name: str, device: torch.device) -> Iterator[Deviation]:
    for flavor, side in SIDES.items():
        images = pictures(len(IDS), side)
        for severity in SEVERITIES:
            corrupt = partial(apply, corruption=name, severity=severity, flavor=flavor)
            batch, last = corrupt(images.to(device), ids=IDS)[-1:], corrupt(images[-1:].to(device), ids=IDS[-1:])
            off = (batch.cpu().int() - corrupt(images[-1:], ids=IDS[-1:])).abs() > 1
            yield Deviation(f"{flavor} {severity}, share of pixels off", float(off.float().mean()), 0.01)
            limit = 0 if device.type == "cpu" or CORRUPTIONS[name].batch_invariant else MAX_SHARE_ROUNDED_OTHERWISE
            share = float((batch != last).float().mean())
            yield Deviation(f"{flavor} {severity}, share of pixels that depend on the batch", share, limit)


def _jpeg(device: torch.device) -> Iterator[Deviation]:
    images = pictures(3, 224)
    codec = jpeg.round_trip_in_torch if device.type == "cpu" else jpeg.round_trip
    for quality in (7, 85):
        differing = codec(images.to(device), quality).cpu() != jpeg.round_trip(images, quality)
        yield Deviation(f"quality {quality}, pixels unlike libjpeg's", int(differing.sum()), 0)


for each in CORRUPTION_SUITE:
    CHECKS.add(DeviceCheck(each, partial(_corruption, each)))
CHECKS.add(DeviceCheck("final JPEG", _jpeg))
