import pytest

from robench.core.condition import CLEAN
from tests.helpers import attack_condition, corruption_condition, first_right, robench_cli, store_result
from tests.reporting.made_up import NAMES


@pytest.fixture(scope="session")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("names")
    for name, clean, attacked in zip(NAMES, (9, 100, 40, 70), (3, None, 20, 8), strict=True):
        store_result(root, name, CLEAN, first_right(clean), data="@data&")
        store_result(root, name, corruption_condition("fog", 1), first_right(clean), data="@data&")
        if attacked:
            store_result(
                root, name, attack_condition("pgd"), first_right(attacked), data="@data&", flags=["zero gradients"]
            )
    store_result(root, "unmeasured", attack_condition("pgd"), first_right(1), data="@data&")
    robench_cli("report", "--paper", "--root", root)
    (page,) = root.glob("reports/*/index.html")
    return page.parent
