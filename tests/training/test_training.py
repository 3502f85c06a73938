from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import robench
from robench import RobenchError
from robench.core.workspace import Workspace
from robench.data.decoding import decode
from robench.data.named_sets import open_data
from robench.data.preprocessing import Preprocessing
from robench.models.fdt.block import logistic_noise
from robench.models.runs import load_trained
from robench.runtime.devices import Runtime
from robench.training.batches import TrainingBatches
from robench.training.loop import Trainer
from robench.training.networks import initialize
from robench.training.objective import Objective
from robench.training.recipe import load_recipe
from tests.helpers import TINY_RECIPE, error_of, json_of, robench_cli


def recipe_for(name, model="fdt-s", data="imagenet100", epochs=None):
    return load_recipe(Workspace.at(), name, model, data, epochs)


def nano():
    torch.manual_seed(0)
    return timm.create_model("fdt_nano_patch8_64", img_size=16, patch_size=4, num_classes=4)


def test_the_default_recipe_is_the_papers():
    paper = recipe_for(None)
    assert (paper.img_size, paper.epochs, paper.warmup_epochs, paper.batch_size) == (224, 300, 20, 512)
    assert (paper.lr, paper.weight_decay, recipe_for(None, "fdt-b").lr) == (1e-3, 0.05, 2e-4)
    assert recipe_for(None, epochs=30).warmup_epochs == 2
    assert recipe_for(None, data="demo").img_size == 32


@pytest.mark.parametrize(
    "text", ["epochs = 50\nlr = 0.01", '\ufeffEpochs = 50\r\n\r\nLR = "1e-2"\r\n', "epochs = 50.0\nlr=1E-2"]
)
def test_a_recipe_reads_the_same_as_people_save_it(text):
    Path("mine.toml").write_bytes(text.encode())
    assert recipe_for("mine.toml") == recipe_for("paper").model_copy(update={"epochs": 50, "lr": 0.01})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("weigth_decay = 0", "Did you mean 'weight_decay'"),
        (" \n", "is empty"),
        ("lr = -1", "lr: Input should be greater than 0"),
        ("lr = 0,001", "not valid TOML"),
        ("epochs = 5", "must be below epochs"),
        ('extends = "mine.toml"', "extends itself"),
        ('extends = "papr"', "Did you mean 'paper'"),
        ("[models.fdt-ss]\nlr = 1", "Did you mean 'fdt-s'"),
        ("momentum = 0.8", 'needs optimizer = "sgd"'),
        ('schedule = "step"\nmilestones = [100, 150]', "shares of the training"),
        ("format = 2", "Upgrade robench"),
    ],
)
def test_a_bad_recipe_names_the_cause(text, message):
    Path("mine.toml").write_text(text)
    with pytest.raises(RobenchError, match=message):
        recipe_for("mine.toml")


@pytest.mark.parametrize("micro_batch", [8, 3])
def test_the_gradient_is_that_of_equation_14_however_the_batch_is_split(micro_batch):
    network, images, targets = nano(), torch.randn(8, 3, 16, 16), torch.rand(8, 4).softmax(dim=1)
    torch.manual_seed(7)
    logits, gates = network.gated_forward(images, "hard", logistic_noise((8, 4, 16), images.device))
    loss = F.cross_entropy(logits, targets) + 3 * (gates.mean(dim=(0, 2)) - 0.2).square().mean()
    expected = torch.autograd.grad(loss, list(network.parameters()))
    result = Objective(network, Runtime.choose(), 0.2, 3).backward(images, targets, 7, micro_batch)
    torch.testing.assert_close(result.loss, loss.detach())
    torch.testing.assert_close([parameter.grad for parameter in network.parameters()], list(expected))


def test_fdt_learns_the_demo_set_within_its_budget():
    Path("short.toml").write_text("epochs = 2\nwarmup_epochs = 0.2")
    row = json_of("train", "fdt-nano", "--budget", "0.3", "--recipe", "short.toml")[0]
    assert row["accuracy"] > 25 and row["fixation"] == pytest.approx(0.3, abs=0.12)
    metrics = pd.read_csv("model_zoo/runs/demo/fdt-nano-b0.3-seed0/metrics.csv")
    assert metrics["val_accuracy"].iloc[-1] == pytest.approx(row["accuracy"])
    assert metrics["loss"].is_monotonic_decreasing and "train_fixation_3" in metrics


def test_the_whole_paper_recipe_is_the_same_for_any_worker_count(photos):
    Path("full.toml").write_text('extends="paper"\nimg_size=16\npatch_size=4\nbatch_size=16\npresize=24')
    runs = [robench.train("fdt-nano", photos, recipe="full.toml", epochs=2, workers=n, root=f"w{n}") for n in (0, 2)]
    torch.testing.assert_close(*map(load_file, runs), rtol=0, atol=0)


def test_repeats_are_decoded_once_and_augmented_each_in_its_own_way(photos, monkeypatch):
    images, decoded = open_data(photos, Workspace.at()).split("train"), []
    monkeypatch.setattr("robench.data.images.decode", lambda path, **_: decoded.append(path) or decode(path))
    changes = {"batch_size": 12, "img_size": 16, "mixup": 0, "cutmix": 0, "random_erasing": 0}
    loader = TrainingBatches(images, recipe_for("paper").model_copy(update=changes), Preprocessing((16, 16)), 0, False)
    batch, targets = next(loader.iterate(0, Runtime.choose(workers=0)))
    assert len(decoded) == len(set(decoded)) == 4
    assert len(batch.unique(dim=0)) == 12
    assert targets.argmax(dim=1).tolist() == images.labels[loader.order(0)[0]].tolist()


def test_repeated_augmentation_and_the_schedule(photos):
    images = open_data(photos, Workspace.at()).split("train")
    loader = TrainingBatches(
        images,
        recipe_for("paper").model_copy(update={"batch_size": 12, "img_size": 16}),
        Preprocessing((16, 16)),
        0,
        False,
    )
    assert set(np.unique(loader.order(0), return_counts=True)[1]) == {3}
    assert set(loader.order(0).flat) != set(loader.order(1).flat)
    trainer, rates = Trainer(nano(), loader, 0.5, Runtime.choose()), []
    decays = {
        id(weight): group["weight_decay"] for group in trainer.optimizer.param_groups for weight in group["params"]
    }
    weights = (trainer.network.pos_embed, trainer.network.head.bias, trainer.network.head.weight)
    assert [decays[id(weight)] for weight in weights] == [0, 0, 0.05]
    for epoch in (0, 10, 150, 300):
        trainer.schedule.step_update(epoch * loader.steps)
        rates.append(trainer.optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([1e-6, (1e-3 + 1e-6) / 2, (1e-3 + 1e-5) / 2, 1e-5])


def test_sgd_with_steps_follows_a_plain_torch_loop_also_across_an_interruption(monkeypatch):
    images = np.random.default_rng(0).integers(0, 256, (8, 4, 4), dtype=np.uint8)
    np.savez("eight.npz", x_train=images, y_train=np.arange(8) % 2)
    Path("net.py").write_text("from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(16, 2))")
    Path("sgd.toml").write_text(
        'optimizer = "SGD"\nmomentum = 0.8\nschedule = "step"\nmilestones = [0.25, 0.75]\nlr_decay = 0.5\n'
        "lr = 0.1\nweight_decay = 0.01\nepochs = 8\nwarmup_epochs = 0\nclip_grad = 0\ncrop_padding = 0"
    )
    monkeypatch.setattr("robench.training.batches.Augmentation.__call__", lambda self, source: source.picture)
    step = Trainer.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "step", lambda self, x, y, number: 1 / 0 if number == 4 else step(self, x, y, number))
        robench.train("net.py:build", "eight.npz", recipe="sgd.toml")
    trained = load_file(robench.train("net.py:build", "eight.npz", recipe="sgd.toml"))

    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2))
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.8, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6], 0.5)
    for _ in range(8):
        optimizer.zero_grad()
        F.cross_entropy(network(torch.tensor(images) / 255), torch.arange(8) % 2).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(trained, dict(network.state_dict()))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_tracks_float32(photos, recipe, precision):
    paths = [
        robench.train("fdt-nano", photos, recipe=recipe, epochs=1, precision=p, root=p) for p in ("fp32", precision)
    ]
    exact, mixed = (pd.read_csv(path.with_name("metrics.csv"))["loss"][0] for path in paths)
    assert mixed != exact and mixed == pytest.approx(exact, rel=0.05)


def test_out_of_memory_leads_to_accumulation(photos, recipe, monkeypatch):
    backward = Objective.backward

    def small_device(self, images, targets, seed, micro_batch, adversary):
        if micro_batch > 5:
            raise torch.OutOfMemoryError if micro_batch > 8 else RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
        return backward(self, images, targets, seed, micro_batch, adversary)

    chosen = robench.train("fdt-nano", photos, recipe=recipe, epochs=1, batch_size=4, root="chosen")
    monkeypatch.setattr(Objective, "backward", small_device)
    forced = robench.train("fdt-nano", photos, recipe=recipe, epochs=1)
    torch.testing.assert_close(load_file(forced), load_file(chosen), rtol=0, atol=0)
    assert pd.read_csv(forced.with_name("metrics.csv"))["images_per_pass"][0] == 4


def test_a_non_finite_loss_stops_and_keeps_the_last_good_checkpoint(trained, recipe, monkeypatch):
    step, command = Trainer.step, ("train", "fdt-nano", "--recipe", recipe, "--overwrite")
    folder = Path("model_zoo/runs/photos/fdt-nano-b0.5-seed0")
    unbroken = load_file(folder / "model.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, x, y, n: step(self, x * torch.nan if n == 9 else x, y, n))
        assert "checkpoint of epoch 2 is kept" in error_of(*command)
    assert all(tensor.isfinite().all() for tensor in load_file(folder / "checkpoint.safetensors").values())
    assert "unfinished" in robench_cli("models").stdout
    assert "epochs 3 to 3" in robench_cli(*command).stderr
    torch.testing.assert_close(load_file(folder / "model.safetensors"), unbroken, rtol=0, atol=0)


def test_a_finished_run_is_not_overwritten_unasked(trained, recipe):
    weights = Path("model_zoo/runs/photos/deit-nano-seed0/model.safetensors")
    before = weights.read_bytes()
    assert "already trained" in robench_cli("train", "deit-nano", "--recipe", recipe).stderr
    assert "epochs (was 3)" in error_of("train", "deit-nano", "--recipe", recipe, "--epochs", "1")
    assert weights.read_bytes() == before
    robench_cli("train", "deit-nano", "--recipe", recipe, "--epochs", "1", "--overwrite", "--tensorboard")
    assert weights.read_bytes() != before
    assert any(b"val_accuracy" in path.read_bytes() for path in weights.with_name("tensorboard").iterdir())


def test_a_run_copied_from_elsewhere_gets_its_curves(trained, recipe):
    history = Path("reports/results/photos/deit-nano-seed0/training.json")
    original = history.read_text()
    history.unlink()
    assert "already trained" in robench_cli("train", "deit-nano", "--recipe", recipe).stderr
    assert history.read_text() == original


def test_the_gate_gradient_is_part_of_a_run(photos, recipe):
    Path("bounded.toml").write_text(recipe.read_text() + 'gate_gradient = "bounded"\n')
    path = robench.train("fdt-nano", photos, recipe="bounded.toml", epochs=1)
    assert load_trained(path).network.blocks[0].gate_gradient == "bounded"
    message = error_of("train", "fdt-nano", "--data", photos, "--recipe", recipe, "--epochs", "1")
    assert "gate_gradient (was bounded)" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("deit-s", "--budget", "0.5"), "takes no --budget"),
        (("fdt-s", "--budget", "50"), "from 0.01 to 1"),
        (("fdt_s",), "Did you mean 'fdt-s'"),
        (("fdt-s", "--device", "cuda:9"), "not usable"),
    ],
)
def test_mistakes_are_refused(arguments, message):
    assert message in error_of("train", *arguments)


def test_any_timm_architecture_trains_and_is_found_again(photos):
    Path("tiny.toml").write_text(TINY_RECIPE.replace("img_size = 16", "img_size = 32\ndrop_path = 0.1"))
    trained = json_of("train", "timm/test_resnet", "--tinted", "--data", photos, "--recipe", "tiny.toml")
    assert trained[0]["model"] == "test_resnet-tinted-seed0" and trained[0]["gmacs"] > 0
    assert json_of("evaluate", "--model", "test_resnet", "--data", photos) == trained


def test_fdt_starts_from_the_layers_it_shares_with_deit():
    deit = timm.create_model("deit_nano_patch8_64", img_size=32, patch_size=4, num_classes=1000)
    fdt = nano()
    initialize(fdt, deit.state_dict(), "deit")
    assert torch.equal(fdt.blocks[2].proj.weight, deit.blocks[2].attn.proj.weight)
    assert torch.equal(fdt.blocks[3].mlp.fc1.weight, deit.blocks[3].mlp.fc1.weight)
    assert torch.equal(fdt.pos_embed[:, 0], deit.pos_embed[:, 0])
    with pytest.raises(RobenchError, match="does not fit"):
        initialize(fdt, timm.create_model("test_resnet").state_dict(), "resnet")


def test_init_takes_a_trained_run(trained):
    source = "model_zoo/runs/photos/deit-nano-seed0/model.safetensors"
    Path("still.toml").write_text(TINY_RECIPE + "lr = 1e-9\nwarmup_lr = 0\nmin_lr = 0")
    path = robench.train("fdt-nano", seed=1, recipe="still.toml", epochs=1, init=source)
    torch.testing.assert_close(load_file(path)["patch_embed.proj.weight"], load_file(source)["patch_embed.proj.weight"])
