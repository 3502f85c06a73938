"""Turning the arguments of `train` into a run's name and recipe."""

from dataclasses import dataclass

from robench.core.errors import RobenchError
from robench.core.model_spec import find_saved
from robench.core.workspace import PathLike, Workspace
from robench.core.zoo import RunName, with_method
from robench.models.factories import is_factory
from robench.training.network import name_run
from robench.training.own_network import find_factory
from robench.training.recipe import Recipe, chosen_method, load_recipe, with_choices


@dataclass(frozen=True)
class Request:
    """The arguments of `train` that define a run. Studies use it to plan runs without starting them."""

    model: str
    budget: float | None = None
    tinted: bool = False
    seed: int = 0
    recipe: PathLike | None = None
    epochs: int | None = None
    name: str | None = None
    adversarial: str | None = None
    eps: float | str | None = None
    attack_steps: int | None = None
    augmix: bool = False
    noise: float | None = None
    tint_strength: float | None = None

    def resolve(
        self, workspace: Workspace, data: str, default_recipe: str | None = None
    ) -> tuple[RunName, Recipe, str | None]:
        """Return the run's name, its recipe and, for a user's own network, its factory."""
        plain, method = chosen_method(self.model.lower(), self.adversarial, self.augmix, self.noise)
        plain, factory = find_factory(self.model if is_factory(self.model) else plain, self.name, workspace)
        name_run(plain, self.budget, self.tinted, self.seed, bool(factory))  # a wrong name is the first thing to say
        recipe = load_recipe(workspace, self.recipe, plain, data, self.epochs, default_recipe)
        recipe = with_choices(
            recipe, method, self.eps, attack_steps=self.attack_steps, tint_strength=self.tint_strength
        )
        run = name_run(with_method(plain, recipe.method_suffix), self.budget, self.tinted, self.seed, bool(factory))
        if find_saved(workspace, run.model):
            raise RobenchError(f"'{run.model}' names a saved model. Remove that first: robench models rm {run.model}")
        return run, recipe, factory
