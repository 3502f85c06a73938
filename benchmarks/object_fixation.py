"""Does FDT fixate the demo set's object more than its background? Usage: python -m benchmarks.object_fixation RUN"""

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
