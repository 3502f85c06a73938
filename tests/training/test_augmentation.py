"""The quick augmentation against timm's own, on the same draws."""

import numpy as np
from PIL import Image
from skimage import data
from timm.data import create_transform

from robench.core.workspace import Workspace
from robench.data.preprocessing import Preprocessing
from robench.runtime.seeds import seed_host
from robench.training.batches import Augmentation, DecodedImage
from robench.training.recipe import load_recipe


def test_the_papers_augmentation_is_timms_but_for_rounding():
    photo, preprocessing = Image.fromarray(data.astronaut()), Preprocessing((224, 224), mean=(0.485, 0.456, 0.406))
    ours = Augmentation(load_recipe(Workspace.at(None), "paper", "fdt-s", "set"), preprocessing)
    theirs = create_transform(
        224, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", use_prefetcher=True
    )
    gaps = []
    for seed in range(150):
        seed_host(seed)
        found = np.asarray(ours(DecodedImage(photo)))
        seed_host(seed)
        gaps.append(np.abs(found.astype(int) - np.asarray(theirs(photo)).transpose(1, 2, 0)).mean())
    assert np.median(gaps) < 0.05 and max(gaps) < 1  # grey levels. Equalizing enlarges a rounding
