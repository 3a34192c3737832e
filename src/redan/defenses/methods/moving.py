"""Moving-target and voting defenses, and the adversarially trained network that they are compared with."""

from functools import partial

from redan.defenses.pools.recipes import RECIPES
from redan.defenses.pools.workshop import Workshop
from redan.defenses.task import Fit, Method, Task


def fit(name: str, task: Task) -> Fit:
    """Build the defense of this name."""
    trainer = Workshop(task, task.fpr)
    return Fit(trainer.bits.widened(RECIPES[name][1](trainer)))


METHODS = [
    Method(name, title, partial(fit, name), suits=("binary",), rank=3, pooled=name != "nn-at")
    for name, (title, _) in RECIPES.items()
]
