import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import robench
from robench import RobenchError
from robench.core.class_names import imagenet_classes
from robench.core.labels import read_class_list
from robench.core.workspace import Workspace
from robench.data.named_sets import open_data
from tests.helpers import error_of, records, robench_cli, small_cnn


def split(data, name="val"):
    return open_data(data, Workspace.at()).split(name)


def picture(path, seed=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)).save(path, "PNG")


def test_three_imagenet_layouts_give_identical_results():
    hundred = sorted(read_class_list("kaggle"))
    everything = sorted({*hundred, *imagenet_classes()[-5:]})
    solution, listing = ["ImageId,PredictionString"], []
    for index, wnid in enumerate(everything):
        name = f"ILSVRC2012_val_{(index * 37) % 1000:08}"
        solution.append(f"{name},{wnid} 1 2 3 4 {wnid} 5 6 7 8 ")
        listing.append(f"{name}.JPEG {index}")
        homes = {
            f"folders/val/{wnid}": "folders/train",
            "flat/ILSVRC/Data/CLS-LOC/val": "flat/ILSVRC/Data/CLS-LOC/train",
        }
        homes |= {"caffe/val": "caffe/train"} | (
            {f"kaggle/val.X/{wnid}": f"kaggle/train.X{1 + index % 4}"} if wnid in hundred else {}
        )
        for val, train in homes.items():
            picture(f"{val}/{name}.JPEG", index)
            picture(f"{train}/{wnid}/{wnid}_1.JPEG", 1000 + index)
    Path("flat/LOC_val_solution.csv").write_text("\n".join(solution))
    Path("caffe/val.txt").write_text("\n".join(listing))

    results, trainings = [], set()
    for layout in ("folders", "flat", "caffe", "kaggle"):
        assert "100 classes, 100 images" in robench_cli("data", "add", "imagenet100", layout, "--replace").stdout
        robench.evaluate(small_cnn(1000), "imagenet100", input_size=16, root=".")
        results.append(records("."))
        trainings.add(split("imagenet100", "train").digest)
        shutil.rmtree("reports")
    assert len(trainings) == 1
    ((name, rows),) = results[0].items()
    assert rows["label"].tolist() == [imagenet_classes().index(wnid) for wnid in hundred]
    assert all(result[name].equals(rows) for result in results)
    assert "lacks 92 of the listed classes" in error_of("data", "add", "cmc", "kaggle", "--classes", "cmc")


def test_clutter_is_ignored_and_labels_never_shift():
    for path in ("d/val/cat/1.jpg", "d/val/dog/2.JPG", "d/val/dog/deep/3.webp"):
        picture(path)
    for path in (
        "d/val/.ipynb_checkpoints/1.jpg",
        "d/val/__MACOSX/1.jpg",
        "d/val/cat/._1.jpg",
        "d/__MACOSX/val/cat/1.jpg",
    ):
        picture(path)
    Path("d/val/an empty folder").mkdir()
    for name in (".DS_Store", "Thumbs.db", "cat/Thumbs.db", "cat/notes.txt"):
        Path("d/val", name).write_text("x")
    images = split("d")
    assert (images.ids, images.labels.tolist()) == (["cat/1.jpg", "dog/2.JPG", "dog/deep/3.webp"], [0, 1, 1])


def test_a_class_missing_from_val_keeps_the_indices():
    for path in ("Train/a/1.png", "Train/b/1.png", "Train/c/1.png", "Validation/a/1.png", "Validation/c/1.png"):
        picture(f"d/{path}", seed=len(path))
    assert split("d").labels.tolist() == [0, 2]
    assert split("d", "train").classes == split("d").classes


CLEAN_LABELS = "file,label\na.jpg,cat\nb c.jpg,dog\nd.jpg,cat\n"
LABEL_FILES = {
    "BOM and CRLF": "\ufeff" + CLEAN_LABELS.replace("\n", "\r\n"),
    "semicolons": CLEAN_LABELS.replace(",", ";"),
    "tabs": CLEAN_LABELS.replace(",", "\t"),
    "blank rows": "\n" + CLEAN_LABELS.replace("\n", "\n,\n\n"),
    "other header": CLEAN_LABELS.replace("file,label", " File Name , CLASS"),
    "title": "My file and label list\n\n" + CLEAN_LABELS,
    "Excel's separator hint": "sep=;\n" + CLEAN_LABELS.replace(",", ";"),
    "no header": CLEAN_LABELS.removeprefix("file,label\n"),
    "no header, semicolons": CLEAN_LABELS.removeprefix("file,label\n").replace(",", ";"),
    "more columns, reordered": 'id,label,note,file\n1,cat,"x, y",d.jpg\n2,dog,,b c.jpg\n3,cat,,a.jpg\n',
    "stems and Windows paths": "image,label\nA,cat\nC:\\data\\b c.jpg,dog\n./d.JPG,cat\n",
    "a repeated row": CLEAN_LABELS + "a.jpg,cat\n",
}


@pytest.fixture
def flat():
    for name in ("a", "b c", "d"):
        picture(f"flat/{name}.jpg")
    return Path("flat/labels.csv")


@pytest.mark.parametrize("form", LABEL_FILES)
def test_label_files_read_the_same_as_people_save_them(flat, form):
    flat.write_bytes(LABEL_FILES[form].encode())
    assert split("flat").ids == ["cat/a.jpg", "cat/d.jpg", "dog/b c.jpg"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_LABELS + "e.jpg,cat\n", "line 5: 'e.jpg' names no single image"),
        (CLEAN_LABELS + "a.jpg,dog\n", "labelled both"),
        (CLEAN_LABELS.replace(",dog", ","), "line 3: 'b c.jpg' has no label"),
        (CLEAN_LABELS.replace("dog", "Cat"), "letter case"),
        ("gone.jpg,cat\na.jpg,dog\n", "line 1: 'gone.jpg'"),
        ('file,label\na.jpg,0\nd.jpg,"1,000"\n', "line 3: '1,000' may have a thousands separator"),
        ("3\n1\n2\n", "two columns"),
        ("a.jpg,cat,7\n", "more than two columns"),
        ("file,label\na.jpg,1\nd.jpg,2\n", "from 0 or from 1"),
    ],
)
def test_a_label_file_that_is_unclear_gets_a_message(flat, content, message):
    flat.write_text(content)
    with pytest.raises(RobenchError, match=message):
        split("flat")


def test_a_label_file_in_another_encoding_or_past_the_limit_is_named(flat):
    flat.write_text(CLEAN_LABELS, "utf-16")
    assert "labels.csv is not UTF-8" in error_of("data", "check", "flat")
    with flat.open("wb") as file:
        file.truncate(300 * 2**20)
    assert "labels.csv is larger than the limit of 256 MB" in error_of("data", "check", "flat")


def test_labels_can_be_declared_to_count_from_one(flat):
    flat.write_text("file,label\na.jpg,1\nb c.jpg,10.0\nd.jpg,2.0e+00\n")
    robench_cli("data", "add", "mine", "flat", "--first-label", "1")
    assert (split("mine").classes, split("mine").indexed) == (("0", "1", "9"), True)


def test_flat_images_without_labels_say_what_is_needed(flat):
    assert "LOC_val_solution.csv" in error_of("data", "add", "mine", "flat")
    assert "mine" not in robench_cli("data", "list").stdout


def test_a_sample_is_balanced_seeded_and_nested():
    images = split("demo")
    assert np.bincount(images.sample(30).labels).tolist() == [3] * 10
    assert set(np.bincount(images.sample(25).labels)) == {2, 3}
    assert set(images.sample(12).ids) < set(images.sample(31).ids)
    assert images.sample(30).ids == images.sample(30).ids != images.sample(30, seed=1).ids


def test_a_limit_above_the_count_says_so(photos, caplog):
    assert robench.evaluate(small_cnn(), photos, limit=500)["n"][0] == 11
    assert "more than the 11 images" in caplog.text


def test_the_registry(photos):
    assert robench_cli("data", "check").stderr.startswith("Data set: the built-in demo. Change it with --data")
    robench_cli("data", "add", "mine", photos)
    assert "Did you mean 'mine'" in error_of("data", "use", "mien")
    assert "--replace" in error_of("data", "add", "mine", photos / "val")
    robench_cli("data", "use", "mine")
    assert "*  mine" in robench_cli("data", "list").stdout
    assert len(split(None)) == 11
