"""What a bug report should say about the machine. It holds no path or name."""

import platform

import torch

from robench.results.provenance import provenance
from robench.runtime.cores import cpu_count
from robench.runtime.devices import Runtime


def describe(runtime: Runtime) -> dict[str, str]:
    """Describe the machine, as the first lines of `robench doctor` do.

    Args:
        runtime: The chosen device and precision.

    Returns:
        Facts about the device, the system and the versions of packages, by name.

    Example:
        >>> from robench.diagnosis.machine import describe
        >>> from robench.runtime.devices import Runtime
        >>> describe(Runtime.choose("cpu"))["device"]
        'cpu, trains in fp32'
    """
    facts = {
        "device": f"{runtime.device}, trains in {runtime.precision}",
        "system": platform.platform(),
        "cpu": f"{cpu_count()} cores, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}",
    }
    if runtime.device.type == "cuda":
        card = torch.cuda.get_device_properties(runtime.device)
        facts["gpu"] = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, capability {card.major}.{card.minor}"
        facts["cuda"] = f"{torch.version.cuda or torch.version.hip}, cuDNN {torch.backends.cudnn.version()}"
    return facts | provenance(runtime.device_name).versions
