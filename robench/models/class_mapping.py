"""Which of a model's outputs stands for each class of a data set."""

import logging
from collections.abc import Sequence

from robench.core.errors import RobenchError, some
from robench.data.imagenet import imagenet_classes

log = logging.getLogger(__name__)


def map_classes(
    data_classes: Sequence[str],
    indexed: bool,
    model_classes: Sequence[str] | None,
    outputs: int,
    model: str,
    *,
    from_files: bool = True,
) -> list[int]:
    """The output index of each data class. `indexed` says that the data gave indices, not names."""
    if model_classes is None and outputs == 1000 and set(data_classes) <= set(imagenet_classes()):
        model_classes = imagenet_classes()
    if model_classes is not None:
        if len(model_classes) != outputs:
            raise RobenchError(f"{model} has {outputs} outputs, but its class list has {len(model_classes)} names.")
        position = {name: index for index, name in enumerate(model_classes)}
        if all(name in position for name in data_classes):
            return [position[name] for name in data_classes]

    if all(name.isdecimal() for name in data_classes):
        numbers = [int(name) for name in data_classes]
        # ImageNetV2 and its kin name their folders by index.
        if indexed or (model_classes is not None and tuple(model_classes) == imagenet_classes() and len(numbers) > 100):
            if max(numbers) >= outputs:
                raise RobenchError(f"The data has label {max(numbers)}, but {model} has outputs 0 to {outputs - 1}.")
            if from_files and max(numbers) + 1 == len(numbers) < outputs:
                raise RobenchError(
                    f"The labels 0 to {max(numbers)} look like the data's own numbering, and {model} has {outputs} "
                    "outputs. Label by WordNet id, or give each output's label with `class_list=FILE`."
                )
            if len(numbers) < outputs:
                log.warning("The labels are taken as indices into the %d outputs of %s.", outputs, model)
            return numbers
        if model_classes is None and sorted(data_classes) != sorted(data_classes, key=int):
            raise RobenchError(
                f"The class folders are numbers, which {model} may have learnt in numeric or in alphabetical order. "
                "Give its order with `class_list=FILE`."
            )

    if model_classes is not None:
        absent = [name for name in data_classes if name not in set(model_classes)]
        raise RobenchError(
            f"{model} has no output for the class {some(absent)}; its classes are {some(model_classes)}. "
            "Name the classes as the model does, or give the model's order with `class_list=FILE`."
        )
    if outputs != len(data_classes):
        raise RobenchError(
            f"{model} has {outputs} outputs and the data has {len(data_classes)} classes ({some(data_classes)}). "
            "Say which output is which class with `class_list=FILE`."
        )
    return list(range(outputs))
