import shlex
import shutil
import textwrap
from pathlib import Path

from tests.helpers import error_of, json_of, robench_cli

CARD = Path("model_zoo/cards/photos/fdt-nano-b0.5.md")


def test_a_card_gives_the_measured_accuracy_and_a_way_to_the_same_weights(trained, photos):
    (measured,) = json_of("evaluate", "--model", "fdt-nano")
    assert len(robench_cli("models", "--cards").stdout.splitlines()) == 2
    card = CARD.read_text()
    assert f" {measured['accuracy']:.1f} |" in card and "Attacks" not in card

    shutil.rmtree("model_zoo")
    Path("recipe.toml").write_text(textwrap.dedent(card.partition("`recipe.toml` is:")[2]))
    (command,) = (line for line in card.splitlines() if line.startswith("    robench train"))
    robench_cli(*shlex.split(command)[1:])
    robench_cli("models", "--cards")
    assert CARD.read_text() == card


def test_a_card_borrows_no_result_from_other_weights(trained, recipe):
    shutil.copytree("model_zoo", "earlier")
    robench_cli("train", "fdt-nano", "--recipe", recipe, "--epochs", "1", "--overwrite")
    shutil.copytree("earlier", "model_zoo", dirs_exist_ok=True)
    robench_cli("models", "--cards")
    assert "Nothing in this table is measured" in CARD.read_text()


def test_cards_need_a_run():
    assert "no finished runs" in error_of("models", "--cards")
