"""Finding which of a model's outputs stands for each class of a data set."""

import logging
from collections.abc import Sequence

from robench.core.class_names import as_meant, imagenet_classes, spelt_as
from robench.core.errors import RobenchError, some

log = logging.getLogger(__name__)


def map_classes(
    data_classes: Sequence[str],
    indexed: bool,
    model_classes: Sequence[str] | None,
    outputs: int,
    model: str,
    *,
    all_classes: bool = True,
) -> list[int]:
    """Return the index of the model's output for each class of the data, or raise if that is ambiguous.

    Classes are matched by name if the model's are known, else taken as indices, else by their sorted order.

    Args:
        data_classes: The data's class names.
        indexed: Whether the data's labels are indices and not names.
        model_classes: The name of each output, if known.
        outputs: The number of the model's outputs.
        model: The model's name, for messages.
        all_classes: Whether the data is a whole data set, and so has every class of its task.
    """
    if (
        model_classes is None
        and outputs in (1000, 1001)
        and set(map(as_meant, data_classes)) <= set(imagenet_classes())
    ):
        model_classes = imagenet_classes() if outputs == 1000 else ("background", *imagenet_classes())
    if model_classes is not None:
        if len(model_classes) != outputs:
            raise RobenchError(f"{model} has {outputs} outputs, but its class list has {len(model_classes)} names.")
        position = {name: index for index, name in enumerate(model_classes)}
        spelt = [spelt_as(name, position) for name in data_classes]
        if None not in spelt:
            return [position[str(name)] for name in spelt]

    if all(name.isdecimal() for name in data_classes):
        numbers = [int(name) for name in data_classes]
        # ImageNetV2 and its kin name their folders by index.
        for_imagenet = outputs in (1000, 1001) and (model_classes is None or tuple(model_classes) == imagenet_classes())
        if indexed or (for_imagenet and len(numbers) > 100 and (min(numbers) == 0 or len(numbers) < outputs)):
            return _as_indices(numbers, outputs, model, all_classes, model_classes is None)
        if model_classes is None and sorted(data_classes) != sorted(data_classes, key=int):
            raise RobenchError(
                f"The class folders are numbers, which {model} may have learnt in numeric or in alphabetical order. "
                "Give its order with `class_list=FILE`."
            )

    if model_classes is not None:
        absent = [name for name, found in zip(data_classes, spelt, strict=True) if found is None]
        raise RobenchError(
            f"{model} has no output for the class {some(absent)}; its classes are {some(model_classes)}. "
            "Name the classes as the model does, or give the model's order with `class_list=FILE`."
        )
    if outputs != len(data_classes):
        hint = "If that folder is no class, the images need a label file." if len(data_classes) == 1 else ""
        raise RobenchError(
            f"{model} has {outputs} outputs and the data has {len(data_classes)} classes ({some(data_classes)}). "
            f"Say which output is which class with `class_list=FILE`. {hint}"
        )
    return list(range(outputs))


def _as_indices(numbers: list[int], outputs: int, model: str, all_classes: bool, unnamed_outputs: bool) -> list[int]:
    """Return the labels as output indices, after checking that they can be."""
    if max(numbers) >= outputs:
        raise RobenchError(f"The data has label {max(numbers)}, but {model} has outputs 0 to {outputs - 1}.")
    if outputs == 1001 and unnamed_outputs and max(numbers) < 1000:
        if len(numbers) == 1000 or (min(numbers) == 0 and max(numbers) >= len(numbers)):
            log.info("%s has 1001 outputs. The first is taken for the background, and each label moved up by 1.", model)
            return [number + 1 for number in numbers]
        raise RobenchError(
            f"{model} has 1001 outputs, and the labels may or may not count the first as the background.\n"
            "Give each output's label with `class_list=FILE`: 0 to 1000, or 'background' and then 0 to 999."
        )
    # A few tensors may well have only the first classes. A whole data set would not.
    if all_classes and max(numbers) + 1 == len(numbers) < outputs:
        raise RobenchError(
            f"The labels 0 to {max(numbers)} look like the data's own numbering, and {model} has {outputs} "
            "outputs. Label by WordNet id, or give each output's label with `class_list=FILE`."
        )
    return numbers
