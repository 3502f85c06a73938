"""The adversarial images that an audit finds, kept while it runs."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
from torch import Tensor

from robench.core.files import write_bytes
from robench.core.hashing import digest


class WorstImages:
    """Holds them by the names of their images: in memory, or in a `folder` that outlives an interruption."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._in_memory: dict[str, Tensor] = {}

    def keep(self, ids: Sequence[str], images: Tensor) -> None:
        for name, image in zip(ids, images.cpu(), strict=True):
            if self.folder is None:
                self._in_memory[name] = image
            else:
                write_bytes(self.folder / digest(name), safetensors.torch.save({"image": image.contiguous().clone()}))

    def forget(self, ids: Sequence[str]) -> None:
        """Drop what an attempt that was cut short has left for these images."""
        for name in ids:
            self._in_memory.pop(name, None)
            if self.folder:
                (self.folder / digest(name)).unlink(missing_ok=True)

    def has(self, name: str) -> bool:
        return name in self._in_memory if self.folder is None else (self.folder / digest(name)).exists()

    def get(self, name: str) -> Tensor | None:
        """Return the adversarial version of that image, on the CPU, if there is one."""
        if self.folder is None:
            return self._in_memory.get(name)
        path = self.folder / digest(name)
        return safetensors.torch.load(path.read_bytes())["image"] if path.exists() else None
