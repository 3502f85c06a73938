"""The audit beside pyautoattack alone, on the same images.

Usage: python -m benchmarks.against_autoattack MODEL DATA EPS LIMIT [INPUT_SIZE]
"""

import sys

from pyautoattack import AutoAttack

import robench
from robench.core.threat import parse_eps
from robench.data.batches import load_batch
from robench.evaluation.options import Options
from robench.evaluation.setup import Setup
from robench.runtime.allocator import reuse_freed_memory

if __name__ == "__main__":
    reuse_freed_memory()
    model, data, eps, limit, *size = sys.argv[1:]
    options = Options(limit=int(limit), batch_size=int(limit), input_size=int(size[0]) if size else None)
    audit = robench.audit(model, data, eps=eps, **options).iloc[0]
    removed = {stage["stage"]: stage["removed"] for stage in audit["stages"] if stage["removed"]}
    print(f"audit: {audit['correct']} of {audit['n']} left; removed {removed}; flags {audit['flags']}")
    print(f"compute attack: {audit['compute']}", flush=True)

    setup = Setup(model, data, options)
    images, device = setup.runner().images, setup.runtime.device
    with setup.subjects(setup.runner()) as (subject,):
        pixels = load_batch(images, subject.preprocessing.crop, range(len(images))).to(device) / 255
        labels = subject.targets(images.labels)
        suite = AutoAttack(subject.classifier, eps=parse_eps(eps), seed=0, device=device)
        print(f"pyautoattack alone: {int((suite.run_standard_evaluation(pixels, labels)[1] == labels).sum())} left")
