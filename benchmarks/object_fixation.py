"""Does FDT fixate the demo set's object more than its background? Usage: python -m benchmarks.object_fixation RUN

On the default runs at budget 0.5, FDT attends to the object, but does not fixate it more than the background. These are
the means over the 100 validation images' patches, for the object and then the background:

- fdt-s: fixation 0.50 and 0.51, attention 0.065 and 0.053.
- fdt-nano: fixation 0.48 and 0.54, attention 0.066 and 0.040.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image

from robench.data.demo import IMAGES, draw
from robench.models.runs import load_trained
from robench.runtime.classifier import Classifier
from robench.visualization.attention import attention_maps

if __name__ == "__main__":
    model = load_trained(Path(sys.argv[1]))
    drawn, crop = [draw("val", index) for index in range(IMAGES["val"])], model.preprocessing.crop
    images = torch.stack([crop(image) for image, _ in drawn]) / 255
    seen = attention_maps(Classifier(model.network, model.preprocessing), images, model.info.name)
    masks = torch.stack([crop(Image.fromarray(mask).convert("RGB"))[0] for _, mask in drawn]) / 255
    covered = F.adaptive_avg_pool2d(masks, seen.attention.shape[1:])
    for name, patches in (("mostly object", covered > 0.5), ("only background", covered == 0)):
        fixation, attention = seen.fixation[patches].mean(), seen.attention[patches].mean()
        print(f"{int(patches.sum())} patches that are {name}: fixation {fixation:.2f}, attention {attention:.3f}")
