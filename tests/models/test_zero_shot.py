"""Zero-shot models, against open_clip on its own with a tiny random CLIP."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image

import robench
from robench import RobenchError
from robench.results.store import read_result
from tests.helpers import error_of, json_of, robench_cli, write_photos

open_clip = pytest.importorskip("open_clip")

MODEL = "open_clip/./clip"
WORDS = ["ant", "bee", "cat", "dog"]


def write_clip(folder="clip", seed=0, preprocessing=None, **config):
    config |= {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 16, "patch_size": 8, "layers": 1, "width": 16, "head_width": 8},
        "text_cfg": {"context_length": 16, "width": 8, "heads": 1, "layers": 1},
    }
    preprocessing = {"mean": [0.4, 0.5, 0.45], "std": [0.2, 0.3, 0.25], **(preprocessing or {})}
    torch.manual_seed(seed)
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing}))
    safetensors.torch.save_file(open_clip.CLIP(**config).state_dict(), f"{folder}/open_clip_model.safetensors")
    return open_clip.create_model_from_pretrained(f"local-dir:{folder}")


@pytest.fixture
def clip():
    write_photos(Path("set"), train=0, val=8)
    return write_clip()


def pictures(folder="set"):
    return [Image.open(file) for file in sorted(Path(folder).rglob("*.png"))]


@torch.no_grad()
def plain_logits(clip, words=WORDS, prompts=("a photo of a {}.",), images=None):
    network, transform = clip
    texts = [open_clip.tokenize([prompt.format(word) for prompt in prompts], 16) for word in words]
    classes = torch.stack([F.normalize(network.eval().encode_text(each)).mean(dim=0) for each in texts])
    features = network.encode_image(torch.stack([transform(picture) for picture in images or pictures()]))
    return network.logit_scale.exp() * F.normalize(features) @ F.normalize(classes).T + (network.logit_bias or 0)


@torch.no_grad()
def our_logits(name=MODEL, data="set", **options):
    model = robench.load_model(name, data, **options)
    return model(torch.stack([model.transform(picture) for picture in pictures()]))


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"preprocessing": {"resize_mode": "squash", "interpolation": "bilinear"}, "init_logit_bias": -10},
        {"preprocessing": {"resize_mode": "longest", "fill_color": 0}, "quick_gelu": True, "init_logit_scale": 4.6},
    ],
)
def test_logits_are_those_of_open_clip(clip, variant):
    clip = write_clip(**variant)
    assert_close(our_logits(), plain_logits(clip))
    prompts = ["a {}, drawn", "{} in a photo", "art of the {}"]
    assert_close(our_logits(prompt=prompts), plain_logits(clip, prompts=prompts))


def test_ids_and_underscores_become_words(clip):
    write_photos(Path("ids"), {"golf_ball": 0, "n00007846": 1, "n02102040": 2}, 0, 3)
    assert_close(our_logits(data="ids"), plain_logits(clip, ["golf ball", "person", "English Springer Spaniel"]))
    Path("ids/val/golf_ball").rename("ids/val/n99999999")
    with pytest.raises(RobenchError, match="no word for the WordNet id n99999999"):
        our_logits(data="ids")


@pytest.mark.parametrize("names", [range(11), range(1, 12), [f"class_{number}" for number in range(11)]])
def test_numbered_classes_are_refused_until_a_list_names_them_in_numeric_order(clip, names):
    write_photos(Path("numbered"), {str(name): index % 10 for index, name in enumerate(names)}, 0, 11)
    assert "--class-list FILE" in error_of("evaluate", "--model", MODEL, "--data", "numbered")
    words = "ant bee cat dog eel fox gnu hen ibis jay kiwi".split()  # noqa: SIM905
    robench.evaluate(MODEL, "numbered", class_list=words, root=".")
    rows = robench.records().set_index("class").loc[list(map(str, names))]
    images = [pictures(f"numbered/val/{name}")[0] for name in names]
    confidence, prediction = plain_logits(clip, words, images=images).softmax(dim=1).max(dim=1)
    assert rows["label"].tolist() == list(range(11)) and rows["prediction"].tolist() == prediction.tolist()
    assert rows["confidence"].tolist() == pytest.approx(confidence.tolist(), abs=1e-4)


def test_arrays_of_another_size_are_enlarged_within_the_model(clip):
    small = [picture.resize((8, 8)).point(lambda value: 64 + value // 2) for picture in pictures()]
    data = np.stack(small), plain_logits(clip, images=small).argmax(dim=1)
    with pytest.raises(RobenchError, match="class_list"):
        robench.evaluate(MODEL, data)
    with pytest.raises(RobenchError, match="input_size=8x8"):
        robench.evaluate(MODEL, data, class_list=WORDS)
    model = robench.load_model(MODEL, class_list=WORDS, input_size=8)
    ours = model(torch.stack([model.transform(picture) for picture in small]))
    torch.testing.assert_close(ours, plain_logits(clip, images=small), rtol=0, atol=0.1)  # Pillow rounds to bytes


def test_a_longer_class_list_lets_its_other_classes_compete(clip):
    (row,) = robench.evaluate(MODEL, "set", class_list=["fox", *reversed(WORDS)], root=".").itertuples()
    assert row.outputs == 5 and robench.records()["label"].tolist() == [4, 4, 3, 3, 2, 2, 1, 1]


@pytest.mark.parametrize(
    ("save", "is_whole"),
    [
        (lambda tuned: {"epoch": 3, "state_dict": torch.nn.DataParallel(tuned).state_dict()}, True),
        (lambda tuned: tuned.visual.state_dict(), False),
        (lambda tuned: {f"visual.{key}": value for key, value in tuned.visual.state_dict().items()}, False),
        (lambda tuned: {f"module.model.{key}": value for key, value in tuned.visual.state_dict().items()}, False),
    ],
)
def test_a_checkpoint_is_a_whole_model_or_a_vision_tower(clip, save, is_whole, caplog):
    tuned, transform = write_clip("tuned", seed=1)
    torch.save(save(tuned), "tuned.pt")
    clip[0].visual = tuned.visual
    assert_close(our_logits(checkpoint="tuned.pt"), plain_logits((tuned, transform) if is_whole else clip))
    assert "randomly" not in caplog.text


def test_missing_weights_are_never_left_random(clip):
    torch.save({key: value for key, value in clip[0].visual.state_dict().items() if key != "proj"}, "part.pt")
    assert "missing: proj" in error_of("evaluate", "--model", f"{MODEL}@part.pt", "--data", "set")
    Path("clip/open_clip_model.safetensors").unlink()
    with pytest.raises(RobenchError, match="Cannot load"):
        our_logits()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "a photo"}, "needs {}"),
        ({"prompt": []}, "list of texts"),
        ({"prompt": "very " * 20 + "{}"}, "same text"),
        ({"class_list": [*WORDS, "Dog"]}, "same text"),
        ({"name": "open_clip/ViT-B-32"}, "no name on the Hugging Face hub"),
    ],
)
def test_what_cannot_be_meant_is_refused(clip, options, cause):
    with pytest.raises(RobenchError, match=cause):
        our_logits(**options)


def test_prompts_identify_a_result_and_the_text_tower_runs_once(clip, monkeypatch):
    texts, encode = [], open_clip.CLIP.encode_text
    monkeypatch.setattr(
        open_clip.CLIP, "encode_text", lambda self, text, **more: texts.append(len(text)) or encode(self, text, **more)
    )
    keys = [
        robench.attack(MODEL, "set", "fgsm", prompt=prompt, root=".")["key"].iloc[-1]
        for prompt in (["a {}", "the {}"], ["the {}", "a {}"], "a {}")
    ]
    assert keys[0] == keys[1] != keys[2] and texts == [8, 4]


def test_prompts_reach_only_the_models_that_take_them_and_the_commands_that_are_printed(clip):
    Path("net.py").write_text("from tests.helpers import small_cnn as build")
    prompts = ["--prompt", "~a {}, it's", "--prompt", "../{}"]
    assert "--prompt is for" in error_of("evaluate", "--model", "net.py:build", "--data", "set", *prompts)
    with pytest.raises(RobenchError, match="is for a zero-shot model that is named"):
        robench.evaluate(robench.load_model(MODEL, "set"), "set", prompt="a {}")
    both = ["--model", f"open_clip/{Path('clip').absolute()}", "--model", "net.py:build", "--data", "set"]
    assert shlex.join(prompts) in robench_cli("attack", "fgsm", *both, *prompts).stdout

    lines = {read_result(file).details.provenance.request.lines[-1] for file in Path().rglob("*.parquet")}
    assert lines == {
        f"robench attack fgsm --model open_clip/clip {shlex.join(prompts)} --data set",
        "robench attack fgsm --model net.py:build --data set",
    }


def test_a_saved_model_keeps_its_prompts_and_takes_the_classes_of_each_data_set(clip):
    robench_cli("models", "add", "mine", MODEL, "--prompt", "art of a {}")
    shutil.copytree("set", "three", ignore=shutil.ignore_patterns("dog"))
    assert_close(our_logits("mine"), plain_logits(clip, prompts=["art of a {}"]))
    assert_close(our_logits("mine", "three", prompt="{}!"), plain_logits(clip, WORDS[:3], ["{}!"]))


@pytest.mark.usefixtures("short_autoattack", "no_figures")
def test_every_measurement_works_on_it(clip):
    labels = plain_logits(clip).argmax(dim=1).tolist()
    for index, (picture, label) in enumerate(zip(pictures(), labels, strict=True)):
        Path("own", WORDS[label]).mkdir(parents=True, exist_ok=True)
        picture.save(f"own/{WORDS[label]}/{index}.png")
    Path("words.txt").write_text("\n".join(WORDS))
    shared = ["--model", MODEL, "--data", "own", "--class-list", "words.txt"]
    assert json_of("evaluate", *shared)[0]["accuracy"] == 100
    assert json_of("attack", "pgd", "--eps", "0.5", *shared)[-1]["accuracy"] == 0
    assert json_of("audit", "--fast", "--eps", "0.5", *shared)[0]["accuracy"] == 0
    for command in (
        "radius --limit 1",
        "certify --sigma 0.1 --samples 20",
        "corrupt fog --severity 1",
        "spatial --angles 2",
    ):
        assert json_of(*command.split(), *shared)[-1]["n"]


def test_a_clip_of_transformers_points_here():
    transformers = pytest.importorskip("transformers")
    transformers.CLIPConfig(architectures=["CLIPModel"]).save_pretrained("theirs")
    write_clip("ours")
    assert "--model open_clip/" in error_of("evaluate", "--model", "hf/./theirs")
    assert "--model open_clip/./ours" in error_of("evaluate", "--model", "hf/./ours")


@pytest.mark.parametrize("as_function", [False, True])
def test_a_wrapper_of_ones_own_is_asked_for_clips_normalisation(clip, as_function):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.clip = clip[0]

        def forward(self, images):
            return self.clip.encode_image(images)[:, :4]

    model = (lambda images: clip[0].encode_image(images)[:, :4]) if as_function else Wrapper()
    with pytest.raises(RobenchError, match=r"networks of open_clip mostly need that.\n.*mean=0.481455,"):
        robench.evaluate(model, "set", input_size=16)
    assert robench.evaluate(model, "set", input_size=16, mean=0.5, std=0.25)["n"].item() == 8
