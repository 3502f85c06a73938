from pathlib import Path

import numpy as np
import pytest

import robench
from robench.core.condition import CLEAN
from tests.helpers import attack_condition, first_right, labelled_by, robench_cli, small_cnn, store_result

OPTIONS = ("--model", "net.py:small_cnn", "--data", "set.npz")


@pytest.fixture(autouse=True)
def three_quarters_right():
    images, labels = labelled_by(small_cnn(), 40)
    labels[:10] = (labels[:10] + 1) % 4
    np.savez("set.npz", images=images, labels=labels)
    Path("net.py").write_text("from tests.helpers import small_cnn")


def test_a_failed_gate_prints_the_rows_names_the_one_that_failed_and_exits_with_3():
    robench_cli("evaluate", *OPTIONS, "--fail-under", 75, "--fail-on-flag")
    failed = robench_cli("attack", "fgsm", "--eps", 0.2, *OPTIONS, "--fail-under", 75, fails=True)
    assert failed.exit_code == 3 and "30/40" in failed.stdout
    assert "fgsm" in (line := failed.stderr.splitlines()[-1]) and "clean" not in line
    for mistake in ("0.75", "101", "high"):
        assert robench_cli("evaluate", *OPTIONS, "--fail-under", mistake, fails=True).exit_code == 1


@pytest.mark.usefixtures("short_autoattack")
def test_a_flag_and_an_unknown_worst_case_do_not_pass():
    network = small_cnn()
    with pytest.raises(robench.GateFailed, match="flagged") as failure:
        robench.evaluate(lambda x: network(x).softmax(dim=1), "set.npz", fail_on_flag=True)
    assert failure.value.rows["correct"][0] == 30
    with pytest.raises(robench.GateFailed, match="unknown"):
        robench.audit(lambda x: network(x).detach().numpy(), "set.npz", eps=1e-4, limit=4, fail_under=0)


@pytest.mark.parametrize(("attacked", "status"), [(30, 3), (48, 0), (70, 0)])
def test_only_a_significant_drop_fails_a_comparison(attacked, status):
    for name, count in {"old": 50, "new": attacked}.items():
        store_result(".", name, CLEAN, first_right(90))
        store_result(".", name, attack_condition("pgd"), first_right(count))
    result = robench_cli("compare", "new", "old", "--fail-if-worse", fails=bool(status))
    assert result.exit_code == status and "pgd" in result.stdout
