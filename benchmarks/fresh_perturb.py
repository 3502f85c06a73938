"""`perturb` in a new process, against a later call and against its bare passes. `against_autoattack` runs this file."""

import json
import runpy
import sys
import time

import torch


def main(nets: str, data: str) -> None:
    network, (images, labels) = runpy.run_path(nets)["cifar_resnet2b"]().eval(), torch.load(data)

    def seconds_to_perturb() -> float:
        started = time.process_time()
        import robench

        robench.perturb(network, images, labels, eps=2 / 255)
        return time.process_time() - started

    first, later, calls = seconds_to_perturb(), seconds_to_perturb(), []
    with network.register_forward_hook(lambda _, __, logits: calls.append((len(logits), logits.requires_grad))):
        seconds_to_perturb()
    network.requires_grad_(False)
    enough, started = images.repeat(8, 1, 1, 1), time.process_time()
    for count, needs_gradient in calls:
        logits = network(batch := enough[:count].detach().requires_grad_(needs_gradient))
        if needs_gradient:
            torch.autograd.grad(logits.sum(), batch)
    bare = time.process_time() - started
    print(json.dumps({"start-up over a later call": first / later - 1, "time over its bare passes": later / bare}))


if __name__ == "__main__":
    main(*sys.argv[1:])
