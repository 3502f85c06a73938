"""ONNX and .pt2 files, against the modules that they were exported from."""

import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from torch import nn

import robench
from robench import RobenchError
from tests import helpers
from tests.faults.colours import swatch_tensors
from tests.helpers import Around, error_of, json_of, labelled_by, robench_cli

pytestmark = pytest.mark.filterwarnings("ignore")

MEAN, STD = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1), torch.tensor([0.9, 1.0, 0.8]).view(3, 1, 1)
EXAMPLE = torch.rand(1, 3, 16, 16)
PLAIN = {"input_range": "0-1"}


def small_cnn(seed=0):
    network = helpers.small_cnn(seed=seed)
    network[3] = nn.AvgPool2d(3, 2)  # the same at 16 px, and ONNX has it
    return network.eval()


def export(network, path, example=EXAMPLE, dynamic=False, **options):
    """The older ONNX exporter takes a twentieth of the time, so the newer one has a test of its own."""
    network.eval()
    if path.endswith(".pt2"):
        shapes = ({0: torch.export.Dim("batch")},) if dynamic else None
        torch.export.save(torch.export.export(network, (example,), dynamic_shapes=shapes), path)
    else:
        axes = {"x": {0: "batch"}} if dynamic else None
        torch.onnx.export(network, (example,), path, input_names=["x"], dynamic_axes=axes, dynamo=False, **options)
    return path


def quantise(source, target, images):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    batches = iter({"x": image[None].numpy()} for image in images)
    quantize_static(
        source, target, type("Reader", (CalibrationDataReader,), {"get_next": lambda _: next(batches, None)})()
    )
    return target


def on_the_grid(network, count=12):
    images = (labelled_by(network, count)[0] * 255).round() / 255
    return images, network(images).argmax(dim=1)


def gradient(model, images):
    images = images.clone().requires_grad_()
    return torch.autograd.grad(model(images)[:, 0].sum(), images)[0]


def normalised(images):
    return (images - MEAN) / STD


# What the export has around the network, its example input, and what the user must say.
EXPORTS = {
    "normalises itself": ({"before": normalised}, EXAMPLE, {}),
    "batch of 5": ({"before": normalised}, EXAMPLE.repeat(5, 1, 1, 1), {}),
    "normalised outside": ({}, EXAMPLE, {"mean": MEAN.flatten(), "std": STD.flatten()}),
    "0-255, NHWC": ({"before": lambda x: normalised(x.permute(0, 3, 1, 2) / 255)}, torch.rand(1, 16, 16, 3), {}),
    "uint8": ({"before": lambda x: normalised(x.float() / 255)}, EXAMPLE.byte(), {}),
    "softmax among others": (
        {"before": normalised, "after": lambda z: (z.argmax(1), z.softmax(1), z.repeat(1, 3))},
        EXAMPLE,
        {},
    ),
}


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("kind", EXPORTS)
def test_an_export_has_the_modules_logits_gradient_and_accuracy_under_attack(kind, suffix):
    around, example, options = EXPORTS[kind]
    module = Around(small_cnn(), before=normalised)
    path, (images, labels) = export(Around(small_cnn(), **around), f"m{suffix}", example), on_the_grid(module)
    loaded = robench.load_model(path, class_list=list("0123"), **options)
    torch.testing.assert_close(*(each(images).log_softmax(dim=1) for each in (loaded, module)), atol=1e-4, rtol=0)
    torch.testing.assert_close(gradient(loaded, images), gradient(module, images), atol=1e-4, rtol=0)
    expected = robench.attack(module, (images, labels), "fgsm", eps="1/255")
    rows = robench.attack(path, (images, labels), "fgsm", eps="1/255", **options)
    assert 0 < expected["correct"][1] < 12
    assert rows[["correct", "flags", "gmacs"]].equals(expected[["correct", "flags", "gmacs"]])


def test_todays_exporter_with_external_weights_gives_a_gradient_and_its_weights_are_watched():
    def network(seed):
        torch.manual_seed(seed)
        layers = [nn.Conv2d(3, 32, 3), nn.GELU(), nn.Mish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(32)]
        return nn.Sequential(*layers, nn.Linear(32, 4)).eval()

    Path("files").mkdir()
    torch.onnx.export(network(0), (EXAMPLE,), "files/m.onnx", verbose=False)
    assert onnx.load("files/m.onnx").opset_import[0].version > 17
    images, labels = labelled_by(network(0))
    found = gradient(robench.load_model("files/m.onnx", **PLAIN), images)
    torch.testing.assert_close(found, gradient(network(0), images))

    assert robench.evaluate("files/m.onnx", (images, labels), root=".", **PLAIN)["accuracy"][0] == 100
    weights = Path("files/m.onnx.data")
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(RobenchError, match=r"m\.onnx\.data has changed"):
        robench.records()
    weights.unlink()
    with pytest.raises(RobenchError, match=r"m\.onnx\.data, which is missing"):
        robench.load_model("files/m.onnx", **PLAIN)


class WithDynamicShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.constant = nn.Linear(128, 4), torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)

    def forward(self, images):
        with torch.no_grad():
            peak = images.amax(dim=(2, 3), keepdim=True)
        first, _, third = (images / peak - self.constant).chunk(3, dim=1)
        rows = torch.maximum(first, third).reshape(images.shape[0] * 2, 128).clamp(max=torch.inf)
        logits = self.linear(rows).view(-1, 2, 4).max(dim=1).values + torch.arange(4)
        return {"features": -logits, "logits": logits}


def test_a_pt2_graph_computes_what_torchs_own_loader_makes_of_it():
    path = export(WithDynamicShapes(), "m.pt2", torch.rand(2, 3, 16, 16), dynamic=True)
    ours, theirs, images = robench.load_model(path, **PLAIN), torch.export.load(path).module(), torch.rand(7, 3, 16, 16)
    assert torch.equal(ours(images), theirs(images)["logits"])
    assert torch.equal(gradient(ours, images), gradient(lambda x: theirs(x)["logits"], images))
    assert torch.equal(robench.load_model(f"{path}#features", **PLAIN)(images), theirs(images)["features"])


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_what_the_file_cannot_tell_is_asked(suffix):
    network = small_cnn()
    data, in_bytes = labelled_by(network), small_cnn()
    in_bytes[0].weight.data /= 255
    path = export(Around(in_bytes, after=lambda z: {"a": -z, "b": z}), f"m{suffix}", output_names=["a", "b"])
    with pytest.raises(RobenchError, match="does not say how its input is normalised"):
        robench.evaluate(path, data)
    with pytest.raises(RobenchError, match=f"as in m{suffix}#a"):
        robench.evaluate(path, data, input_range="0-255")
    assert robench.evaluate(f"{path}#b", data, input_range="0-255")["accuracy"][0] == 100
    assert robench.evaluate(f"{path}#b", data, mean=0, std=1 / 255)["accuracy"][0] == 100


def test_a_flag_that_cannot_be_meant_is_refused():
    path, data = export(Around(small_cnn(), before=normalised), "m.onnx"), labelled_by(small_cnn())
    for options, message in (
        ({"mean": MEAN.flatten(), "std": STD.flatten()}, "would get it twice"),
        ({"precision": "bf16"}, "precision that it was exported in"),
    ):
        with pytest.raises(RobenchError, match=message):
            robench.evaluate(path, data, **options)
    with pytest.raises(RobenchError, match="takes only 16x16 px, and gets 20x20"):
        robench.evaluate(path, (torch.rand(12, 3, 20, 20), data[1]))
    with pytest.raises(RobenchError, match=r"goes with FILE\.onnx"):
        robench.evaluate(small_cnn(), data, input_range="0-255")


def test_pictures_are_cropped_to_the_files_size_as_the_user_says(photos):
    export(small_cnn(), "m.onnx")
    flags = ["--data", photos, "--input-range", "0-1", "--crop-pct", "0.9"]
    robench_cli("models", "add", "shipped", "m.onnx", *flags[2:], "--interpolation", "bicubic")
    robench.evaluate(small_cnn(), photos, input_size=16, crop_pct=0.9, interpolation="bicubic", name="module", root=".")
    json_of("evaluate", "--model", "shipped", *flags[:2]), json_of("evaluate", "--model", "m.onnx", *flags)
    module, shipped, bilinear = (robench.records(name)["confidence"] for name in ("module", "shipped", "m.onnx"))
    assert np.allclose(shipped, module, atol=1e-5) and not np.allclose(bilinear, module, atol=1e-5)


def test_an_int8_file_is_scored_by_onnxruntime_and_refuses_gradient_attacks():
    network = small_cnn()
    images, labels = labelled_by(network, 40)
    path = quantise(export(network, "float.onnx"), "int8.onnx", images)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    expected = np.concatenate([session.run(None, {"x": image[None].numpy()})[0] for image in images])
    assert np.array_equal(robench.load_model(path, **PLAIN)(images), expected)
    assert not np.allclose(expected, network(images).detach(), atol=1e-3)

    with pytest.raises(RobenchError, match=r"no gradient, since it is quantised\.\n.*transfer_from"):
        robench.attack(path, (images, labels), "pgd", **PLAIN)
    rows = robench.attack(path, (images, labels), "pgd", eps="8/255", transfer_from=network, root=".", **PLAIN)
    assert rows["correct"].tolist() == [(expected.argmax(1) == labels.numpy()).sum(), 0]


def test_a_dynamically_quantised_file_scores_each_image_alone():
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(export(small_cnn(), "float.onnx", dynamic=True), "int8.onnx", op_types_to_quantize=["MatMul"])
    model, images = robench.load_model("int8.onnx", **PLAIN), labelled_by(small_cnn())[0]
    assert torch.equal(model(images)[:1], model(images[:1]))


def test_a_copy_that_gives_other_logits_gives_no_gradient(monkeypatch):
    path, data = export(small_cnn(), "m.onnx"), labelled_by(small_cnn())
    monkeypatch.setattr("onnx2torch.convert", lambda _: small_cnn(seed=1))
    assert robench.evaluate(path, data, **PLAIN)["accuracy"][0] == 100
    with pytest.raises(RobenchError, match="gives other logits than the file"):
        robench.attack(path, data, "fgsm", **PLAIN)


def edit_onnx(edit):
    model = onnx.load(export(small_cnn(), "m.onnx"))
    edit(model)
    Path("m.onnx").write_bytes(model.SerializeToString())


def with_operator(name, domain=""):
    def edit(model):
        relu = next(node for node in model.graph.node if node.op_type == "Relu")
        relu.op_type, relu.domain = name, domain
        model.opset_import.extend([helper.make_opsetid(domain, 1)] if domain else [])

    return edit


def weights_from_outside(model):
    Path("secret").write_bytes(bytes(4096))
    tensor = model.graph.initializer[0]
    onnx.external_data_helper.set_external_data(tensor, str(Path("secret").absolute()))
    tensor.ClearField("raw_data")


def second_input(model):
    model.graph.input.append(helper.make_tensor_value_info("mask", TensorProto.FLOAT, [1]))


def short_weights(model):
    model.graph.initializer[0].raw_data = numpy_helper.from_array(np.zeros(3, np.float32)).raw_data


def error_for(path):
    images, labels = labelled_by(small_cnn())
    np.savez("set.npz", images=images, labels=labels)
    message = error_of("attack", "fgsm", "--model", path, "--data", "set.npz", "--input-range", "0-1")
    assert len(message.splitlines()) == 2 and path in message
    return message


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (with_operator("Sparkle"), "the operator Sparkle"),
        (with_operator("Sparkle", "com.example"), "the operator com.example:Sparkle"),
        (with_operator("Sinh"), "onnx2torch cannot convert its operator Sinh"),
        (lambda model: setattr(model.opset_import[0], "version", 99), "pip install -U onnxruntime"),
        (weights_from_outside, "outside its own folder"),
        (second_input, "has 2 inputs (x, mask)"),
        (short_weights, "Copy or export it again"),
    ],
)
def test_an_onnx_file_that_cannot_run_gets_the_cause_and_the_fix(edit, message):
    edit_onnx(edit)
    assert message in error_for("m.onnx")


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_damaged_file_is_called_so(suffix):
    whole = Path(export(small_cnn(), f"m{suffix}")).read_bytes()
    for content in (whole[: len(whole) // 2], b"", b"version https://git-lfs.github.com/spec/v1"):
        Path(f"m{suffix}").write_bytes(content)
        assert "is damaged" in error_for(f"m{suffix}")


def test_a_missing_extra_is_named(monkeypatch):
    export(small_cnn(), "m.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "pip install 'robench[onnx]'" in error_for("m.onnx")


def test_a_pt2_file_in_training_mode_is_refused():
    torch.export.save(torch.export.export(small_cnn().train(), (torch.rand(2, 3, 16, 16),)), "m.pt2")
    assert "model.eval()" in error_for("m.pt2")


# A file that would run code creates this one.
TOUCH = "__import__('pathlib').Path('ran').touch()"


class Touches:
    def __reduce__(self):
        return Path("ran").touch, ()


def pickled():
    torch.save(Touches(), buffer := io.BytesIO())
    return buffer.getvalue()


def edit_pt2(edit):
    with zipfile.ZipFile(export(small_cnn(), "m.pt2")) as archive:
        members = {name.removeprefix("m/"): archive.read(name) for name in archive.namelist()}
    members |= {name: json.loads(content) for name, content in members.items() if name.endswith(".json")}
    edit(members, members["models/model.json"]["graph_module"]["graph"])
    with zipfile.ZipFile("m.pt2", "w") as archive:
        for name, content in members.items():
            archive.writestr(f"m/{name}", json.dumps(content) if name.endswith(".json") else content)


def pickled_weight(members, _):
    entry = members["data/weights/model_weights_config.json"]["config"]["0.weight"]
    entry["use_pickle"], members[f"data/weights/{entry['path_name']}"] = True, pickled()


def pickled_constant(members, _):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    members["data/constants/model_constants_config.json"]["config"]["thing"] = entry
    members["data/constants/opaque_obj_0"] = pickle.dumps(Touches())


def calling(target, *arguments):
    inputs = [{"name": "", "arg": argument, "kind": 1} for argument in arguments]
    return lambda _, graph: graph["nodes"].insert(
        0, {"target": target, "inputs": inputs, "outputs": [], "metadata": {}}
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda members, _: members.update({"data/sample_inputs/model.pt": pickled()}), "could run code"),
        (pickled_weight, "could run code"),
        (pickled_constant, "could run code"),
        (lambda members, _: members.update({"data/aotinductor/model/a.so": b""}), "AOTInductor"),
        (calling("torch.os.mkdir", {"as_string": "ran"}), "not among the tensor operators"),
        (calling("torch.ops.aten.save.default", {"as_int": 1}, {"as_string": "ran"}), "not among the tensor"),
        (calling("torch.ops.aten.from_file.default", {"as_string": "ran"}, {"as_bool": True}), "not among the tensor"),
    ],
)
def test_a_pt2_file_that_would_run_code_is_refused(edit, message):
    edit_pt2(edit)
    assert message in error_for("m.pt2") and not Path("ran").exists()


def test_expressions_and_names_in_a_file_are_never_evaluated():
    def edit(members, graph):
        members["models/model.json"]["guards_code"] = [TOUCH]
        graph["sym_int_values"]["s0"] = {"as_expr": {"expr_str": TOUCH, "hint": None}}

    edit_pt2(edit)
    edit_onnx(lambda model: setattr(model.graph.node[0], "name", 'a" if open("ran", "w") else "a'))
    for path in ("m.pt2", "m.onnx"):
        assert robench.attack(path, labelled_by(small_cnn()), "fgsm", **PLAIN)["accuracy"][0] == 100
    assert not Path("ran").exists()


def onnx_file(nodes, shape=("n", 3, 8, 8), name="m.onnx", **constants):
    """The nodes lead from `x` to `y`."""
    graph = helper.make_graph(
        [helper.make_node(kind, inputs.split(","), [output], **more) for kind, inputs, output, more in nodes],
        "g",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(torch.as_tensor(each).float().numpy(), key) for key, each in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), name)
    return name


def means_of(value, output="y"):
    return [("GlobalAveragePool", value, "pooled", {}), ("Flatten", "pooled", output, {})]


def clean_and_attacked(path, **options):
    return robench.attack(path, swatch_tensors(lead=4, side=8), "fgsm", eps="8/255", **options)["accuracy"].tolist()


@pytest.mark.parametrize(
    "last",
    [
        [("LogSoftmax", "z", "y", {})],
        [("Softmax", "z", "p", {}), ("Log", "p", "y", {})],
        [("Add", "z,lean", "l", {}), ("Softmax", "l", "p", {}), ("Div", "p,prior", "y", {})],
        [("Mul", "z,steep", "s", {}), ("Softmax", "s", "y", {})],
    ],
)
def test_a_file_is_scored_on_what_it_gives_whatever_its_last_steps(last):
    constants = {"lean": [1, 0, 0], "prior": [torch.e, 1, 1], "steep": 3000}
    assert clean_and_attacked(onnx_file([*means_of("x", "z"), *last], **constants), **PLAIN) == [100, 0]


def test_a_saturated_softmax_does_not_hide_the_gradient_from_the_audit():
    nodes = [*means_of("x", "z"), ("Mul", "z,steep", "s", {}), ("Softmax", "s", "y", {})]
    row = robench.audit(onnx_file(nodes, steep=1e4), swatch_tensors(side=8), eps=0.13, fast=True, **PLAIN).iloc[0]
    assert row["stages"][1] == {"stage": "search", "removed": 12, "left": 0}


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("kind", ["Conv", "MaxPool", "AveragePool"])
def test_automatic_padding_has_a_gradient(kind, mode):
    more = {"auto_pad": mode, "strides": [3, 2], "kernel_shape": [4, 3]}
    nodes = [(kind, "x,k" if kind == "Conv" else "x", "f", more), ("Clip", "f,,top", "c", {}), *means_of("c")]
    loaded = robench.load_model(onnx_file(nodes, k=torch.rand(3, 3, 4, 3), top=99), **PLAIN)
    images, step = torch.rand(2, 3, 8, 8), 1e-3 * torch.rand(2, 3, 8, 8)
    change = (loaded(images + step) - loaded(images))[:, 0].sum()
    assert (gradient(loaded, images) * step).sum().item() == pytest.approx(change.item(), rel=0.02)


@pytest.mark.parametrize("first", [("Identity", "x", "t", {}), ("Transpose", "x", "t", {"perm": [0, 3, 1, 2]})])
def test_a_file_with_no_fixed_axis_gets_the_layout_that_it_runs_on(first):
    nodes = [first, ("Conv", "t,k", "f", {}), *means_of("f")]
    assert clean_and_attacked(onnx_file(nodes, "nchw", k=torch.eye(3).view(3, 3, 1, 1)), **PLAIN) == [100, 0]


@pytest.mark.parametrize("shape", [(1, 64), ("n", 64, 1), (1, 1, 1, 64)])
def test_a_flat_input_gets_a_square_picture(shape):
    halves = torch.eye(2).repeat_interleave(4, dim=1).repeat(1, 8)
    path = onnx_file([("Flatten", "x", "f", {}), ("MatMul", "f,w", "y", {})], shape, w=halves.T)
    for label, half in enumerate(halves):
        Path(f"set/{label}").mkdir(parents=True)
        Image.fromarray((255 * half).view(8, 8).byte().numpy()).save(f"set/{label}/0.png")
    assert robench.evaluate(path, "set", **PLAIN)["accuracy"][0] == 100
    with pytest.raises(RobenchError, match="flat square"):
        robench.evaluate(onnx_file([("Flatten", "x", "y", {})], (1, 192, 1)), "set", **PLAIN)


def test_weights_behind_a_link_are_read_for_scores_and_gradients():
    model = onnx.load(onnx_file([("Conv", "x,k", "f", {}), *means_of("f")], k=torch.eye(3).view(3, 3, 1, 1)))
    Path("blobs").mkdir(), Path("snapshot").mkdir()
    onnx.save(model, "blobs/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for name, blob in (("m.onnx", "a1"), ("m.data", "b2")):
        Path("blobs", name).rename(f"blobs/{blob}")
        Path("snapshot", name).symlink_to(f"../blobs/{blob}")
    assert clean_and_attacked("snapshot/m.onnx", **PLAIN) == [100, 0]


def test_a_graph_that_converts_a_normalisation_asks_and_one_with_caffes_means_asks_for_the_order():
    def scaled(factor, shift):
        nodes = [("Mul", "x,a", "m", {}), ("Add", "m,b", "s", {}), *means_of("s")]
        return onnx_file(nodes, a=torch.tensor(factor).view(-1, 1, 1), b=torch.tensor(shift).view(3, 1, 1))

    with pytest.raises(RobenchError, match="does not say how"):
        clean_and_attacked(scaled([0.458, 0.448, 0.45], [-0.03, -0.088, -0.188]))
    with pytest.raises(RobenchError, match="channel_order=bgr"):
        clean_and_attacked(scaled([1.0], [-104.0, -117, -123]))
