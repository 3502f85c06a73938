"""Models of torchvision and transformers, against those libraries on their own."""

from pathlib import Path

import pytest
import torch
import torchvision

import robench
from robench.core.class_names import imagenet_classes
from robench.data.demo import draw

PICTURES = [draw("val", index)[0].resize(size) for index, size in enumerate([(300, 260), (90, 140), (224, 224)])]


def logits_of(model):
    with torch.no_grad():
        return model(torch.stack([model.transform(picture) for picture in PICTURES]))


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x1_5"])  # resized to 256 and to 232
def test_torchvision_weights_bring_their_preprocessing_and_classes(name, monkeypatch):
    weights, network = torchvision.models.get_model_weights(name).DEFAULT, torchvision.models.get_model(name)
    monkeypatch.setenv("TORCH_HOME", ".")
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(network.state_dict(), f"hub/checkpoints/{Path(weights.url).name}")
    model = robench.load_model(f"torchvision/{name}")
    pixels = torch.stack([model.transform(picture) for picture in PICTURES])
    expected = torch.stack([weights.transforms()(picture) for picture in PICTURES])
    torch.testing.assert_close(model.normalize(pixels), expected)
    torch.testing.assert_close(logits_of(model), network.eval()(expected).detach())
    assert model.classes == imagenet_classes()


def test_a_torchvision_checkpoint_sets_the_head_and_names_no_classes():
    torch.save(torchvision.models.mobilenet_v3_small(num_classes=7).state_dict(), "mine.pt")
    model = robench.load_model("torchvision/mobilenet_v3_small@mine.pt")
    assert logits_of(model).shape == (3, 7) and model.classes is None
    with pytest.raises(robench.RobenchError, match="resnet18"):
        robench.load_model("torchvision/resnet-18")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def tiny_vit(transformers, kind="ViTForImageClassification", names=("dog", "ant", "cat")):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, id2label=dict(enumerate(names)), initializer_range=0.3, **sizes)
    return getattr(transformers, kind)(config).eval()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ViTImageProcessor", {"size": {"height": 32, "width": 32}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 32}, "image_mean": [0.4, 0.5, 0.6]}),
    ],
)
def test_a_transformers_model_gives_the_logits_of_its_own_processor(transformers, kind, settings):
    network, processor = tiny_vit(transformers), getattr(transformers, kind)(**settings)
    network.save_pretrained("saved"), processor.save_pretrained("saved")
    model = robench.load_model("hf/saved")
    torch.testing.assert_close(logits_of(model), network(**processor(PICTURES, return_tensors="pt")).logits.detach())
    assert model.classes == ("dog", "ant", "cat")

    tuned = tiny_vit(transformers, names="abcde")
    torch.save(tuned.state_dict(), "tuned.pt")
    expected = tuned(**processor(PICTURES, return_tensors="pt")).logits.detach()
    torch.testing.assert_close(logits_of(robench.load_model("hf/saved@tuned.pt")), expected)


def test_a_transformers_model_that_would_be_misread_is_refused(transformers):
    size = {"height": 32, "width": 32}
    tiny_vit(transformers, "ViTModel").save_pretrained("headless")
    transformers.ViTImageProcessor(size=size).save_pretrained("headless")
    with pytest.raises(robench.RobenchError, match="no trained classifier"):
        robench.load_model("hf/headless")
    tiny_vit(transformers).save_pretrained("bytes")
    transformers.ViTImageProcessor(size=size, do_rescale=False).save_pretrained("bytes")
    with pytest.raises(robench.RobenchError, match="does more than"):
        robench.load_model("hf/bytes")


@pytest.mark.parametrize(
    ("name", "next_step"),
    [
        ("vit_small_patch14_dinov2", "robench train timm/vit_small_patch14_dinov2 --probe"),
        ("vit_base_patch32_clip_224.openai", "model=open_clip/timm/vit_base_patch32_clip_224.openai"),
    ],
)
def test_timm_weights_that_give_features_are_refused_before_any_download(name, next_step):
    with pytest.raises(robench.RobenchError, match=next_step):
        robench.load_model(f"timm/{name}")
