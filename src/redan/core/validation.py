"""Range checks on options: pydantic does the checking, and one function words its complaints."""

from functools import cache
from typing import Annotated, get_args, get_origin, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from redan.core.errors import InputError

Seed = Annotated[int, Field(ge=0, le=2**32 - 1, description="a whole number from 0 to 4294967295")]
Threshold = Annotated[float | None, Field(allow_inf_nan=False, description="a finite score")]
RowLimit = Annotated[int | None, Field(ge=1, description="a number of rows, 1 or more")]


def validate_fields(settings: object) -> None:
    """Check a frozen dataclass's `Annotated` fields, and convert each value to its field's type.

    A field is declared as `Annotated[type, Field(..., description=...)]`. The description says what to give.
    """
    kind: type = type(settings)
    for name, (adapter, wanted) in _checks(kind).items():
        value = getattr(settings, name)
        try:
            # Text is never converted, since a caller who passes "5" has mixed up the arguments.
            valid = adapter.validate_python(value, strict=isinstance(value, str))
        except ValidationError:
            raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give {wanted}.") from None
        object.__setattr__(settings, name, valid)


@cache
def _checks(kind: type) -> dict[str, tuple[TypeAdapter[object], str]]:
    hints = get_type_hints(kind, include_extras=True)
    return {
        name: (TypeAdapter(hint), get_args(hint)[1].description)
        for name, hint in hints.items()
        if get_origin(hint) is Annotated
    }
