"""Substituting an affine function of one column, known up to an error, for each input of a form."""

from dataclasses import dataclass, replace

import numpy as np

from redan.core.arrays import Floats, Ints, Matrix, selector, to_csr
from redan.models.forms.base import Form
from redan.models.forms.dense import Dense, Layer, affine_slack
from redan.models.forms.kernel import Kernel, Likeness
from redan.models.forms.linear import Linear
from redan.models.forms.neighbours import Neighbours


@dataclass(frozen=True)
class Substitution:
    """Input j is `scale[j]` times column `source[j]`, plus `shift[j]`.

    The library's input is off by at most `error[j]` plus column `error_source[j]`, unless that is -1.
    Those errors are added to the sizes from which the form works out its slack.
    """

    width: int
    source: Ints
    scale: Floats
    shift: Floats
    error_source: Ints
    error: Floats

    def into(self, form: Form) -> Form:
        """The form over the `width` columns."""
        if isinstance(form, Linear) and form.centre is None:
            return replace(form, layer=self._layer(form.layer, form.precision))
        if isinstance(form, Dense) and form.centre is None:
            return replace(form, layers=(self._layer(form.layers[0], form.precision), *form.layers[1:]))
        if isinstance(form, Kernel | Neighbours):
            return replace(form, likeness=self._likeness(form.likeness))
        raise ValueError(f"a {type(form).__name__} cannot stand behind stages")

    @property
    def _gather(self) -> Matrix:
        return to_csr(selector(self.source, self.width) * self.scale)

    def _layer(self, layer: Layer, precision: float) -> Layer:
        # The least share of a sum's size that any slack allows for.
        unit = Layer(np.zeros((1, 1)), np.ones(1))
        rate = affine_slack(unit, np.zeros((1, 1)), 0, precision, None)[1].item()
        errors = selector(self.error_source, self.width) / rate
        return replace(
            layer,
            weights=self._gather @ layer.weights,
            bias=self.shift @ layer.weights + layer.bias,
            gross=(abs(self._gather) + errors) @ layer.sizes,
            gross_bias=(np.abs(self.shift) + self.error / rate) @ layer.sizes + layer.bias_sizes,
            roundings=layer.roundings + len(self.source),
        )

    def _likeness(self, old: Likeness) -> Likeness:
        """An input's error e moves a likeness by at most `error` times the size that e / error adds."""
        gather, shift = self._gather, self.shift
        errors = selector(self.error_source, self.width) / old.error**2
        return replace(
            old,
            pull=to_csr(gather @ old.pull),
            bias=old.bias + shift @ old.pull + shift @ old.linear + shift**2 @ old.square,
            linear=gather @ (old.linear + 2 * shift * old.square),
            square=gather.power(2) @ old.square,
            reach=np.sqrt(2 * (gather.power(2) + errors) @ old.reach**2),
            radius=old.radius + float(np.linalg.norm((np.abs(shift) + self.error / old.error) * old.reach)),
        )
