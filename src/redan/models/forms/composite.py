"""Visiting the simple forms that a `Blend`, an `Argmax` or a `LinearForest` is made of."""

from collections.abc import Callable
from dataclasses import replace

from redan.models.forms.argmax import Argmax
from redan.models.forms.base import Form, Lowered
from redan.models.forms.blend import Blend
from redan.models.forms.linear_forest import LinearForest


def simple_forms(form: Form) -> list[Form]:
    """The forms inside a composite form, at any depth. Any other form gives itself."""
    if isinstance(form, Blend | Argmax):
        return [part for member in form.members for part in simple_forms(member.form)]
    return [form.trees, form.leaves] if isinstance(form, LinearForest) else [form]


def has_linear_leaves(form: Form) -> bool:
    """Whether it is, or holds, a `LinearForest`."""
    if isinstance(form, Blend | Argmax):
        return any(has_linear_leaves(member.form) for member in form.members)
    return isinstance(form, LinearForest)


def map_forms(change: Callable[[Form], Form], form: Form) -> Form:
    """`form`, with `change` applied to each of its `simple_forms`."""

    def changed(members: tuple[Lowered, ...]) -> tuple[Lowered, ...]:
        return tuple(replace(member, form=map_forms(change, member.form)) for member in members)

    if isinstance(form, Blend):
        return replace(form, members=changed(form.members))
    if isinstance(form, Argmax):
        return Argmax(tuple(changed(group) for group in form.leads))
    if isinstance(form, LinearForest):
        return replace(form, trees=change(form.trees), leaves=change(form.leaves))  # type: ignore[arg-type]
    return change(form)
