"""Workspaces of made-up results, for tests of the page."""

import numpy as np

from robench.attacks.conditions import attack_conditions
from robench.core.condition import CLEAN, Condition
from robench.core.flags import Audit, Check, CurvePoint, Radii
from robench.corruptions.applying import corruption_conditions
from tests.helpers import run_info, store_result

NAMES = ["<script>alert(1)</script>", "a_b&c%", "=1+1", r"_$\frac{x$ #^~|[*"]
FLAG, EVIDENCE = "adaptive beats white-box", "of 90 images, straight-through leaves 11, and the own gradient 47"
AUDIT = Condition("audit", "worst_case", settings={"norm": "linf", "eps": 2 / 255}, changes="linf 2/255", version=2)
RADIUS = Condition("radius", "radius", settings={"norm": "linf", "own_gradients": False}, changes="linf")
CONDITIONS = [CLEAN, *attack_conditions("all", "paper", None, None), *corruption_conditions("all", None, "imagenet-c")]


def store_study(root, count=200):
    """FDT 0.5 is far better under attack, and otherwise like DeiT. FDT 0.2 is flagged."""
    random, classes = np.random.default_rng(0), {"class": [f"kind {index % 10}" for index in range(count)]}
    hardness = random.random(count)
    for model, budget in (("deit-nano", None), ("fdt-nano", 0.2), ("fdt-nano", 0.5)):
        for tinted, seed in [(False, 0), (False, 1), (False, 2), *[(True, 0)] * (budget != 0.2)]:
            info = run_info(model, budget, seed, tinted)
            for condition in CONDITIONS:
                level = (
                    0.2 + 0.3 * (budget == 0.5)
                    if condition.kind == "attack"
                    else 0.7 - 0.08 * (condition.severity or 0)
                )
                correct = hardness + random.normal(0, 0.1, count) < level - 0.2 * tinted
                costs = {"fixation": random.random(count), "macs": np.full(count, budget * 1e9)} if budget else {}
                store_result(root, info, condition, correct, **classes, **costs)
            if not tinted:
                flagged, radii = (
                    budget == 0.2,
                    (0.7 - hardness).clip(min=0) * random.uniform(0.01, 0.03 + (budget or 0) / 20, count),
                )
                check = Check(FLAG, "flag" if flagged else "pass", EVIDENCE, "")
                audit = Audit("linf 2/255", 70, [], [check], [CurvePoint(0, 70), CurvePoint(0.1, 0)], None)
                store_result(root, info, AUDIT, radii > 2 / 255, flags=[FLAG] * flagged, more={"audit": audit})
                store_result(root, info, RADIUS, radii > 0, radius=radii, more={"radii": Radii(1, 1, [], None)})


def store_partial(root, count=10):
    """Two of the attacks for one model and one for another, on very few images."""
    for name, attacks in (("timm/resnet18.a1_in1k", ("fgsm", "pgd")), ("timm/resnet50.a1_in1k", ("fgsm",))):
        for condition in CONDITIONS:
            if condition.kind != "attack" or condition.name in attacks:
                right = (
                    0 if condition.name == "pgd" else 8 - (condition.severity or 0) - 3 * (condition.kind == "attack")
                )
                store_result(root, name, condition, np.arange(count) < right, classes=1000)
