"""Named tuples that compiled code passes by reference.

Numba passes a named tuple as one argument for each word of each field, so a search's workspace makes hundreds
in every call. Under `by_reference` a kernel unpacks it once, onto its stack, and passes a pointer.
"""

import hashlib
from typing import TypeVar

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils
from numba.core.typing import templates

from redan.core.jit_pipeline import NumbaObject

_Class = TypeVar("_Class", bound=type)


def by_reference(named_tuple: _Class) -> _Class:
    """Decorate a named tuple that Python makes, and whose fields compiled code only reads by name.

    A field is a number, an array, None, or a tuple of those. It lasts as long as the kernel's call.
    """

    @extending.typeof_impl.register(named_tuple)
    def typeof(value: tuple[object, ...], context: NumbaObject) -> StructType:
        fields = [extending.typeof_impl(field, context) for field in value]
        return StructType(types.NamedTuple(fields, named_tuple))

    return named_tuple


class StructType(types.Type):
    """The Numba type of a pointer to a named tuple's fields."""

    def __init__(self, pointee: types.NamedTuple) -> None:
        self.pointee = pointee
        self.instance_class = pointee.instance_class
        # The name is part of every symbol, and the fields' types would add kilobytes to each.
        fields = hashlib.sha256(repr((self.instance_class.__module__, str(pointee))).encode()).hexdigest()
        super().__init__(f"{self.instance_class.__name__}_{fields[:16]}")

    @property
    def key(self) -> types.NamedTuple:
        return self.pointee


@extending.register_model(StructType)
class _PointerModel(extending.models.PrimitiveModel):
    def __init__(self, manager: NumbaObject, kind: StructType) -> None:
        super().__init__(manager, kind, cgutils.voidptr_t)


@templates.infer_getattr
class _FieldTypes(templates.AttributeTemplate):
    key = StructType

    def generic_resolve(self, kind: StructType, name: str) -> types.Type | None:
        return dict(zip(kind.pointee.fields, kind.pointee.types, strict=True)).get(name)


@imputils.lower_getattr_generic(StructType)
def _load_field(
    context: NumbaObject, builder: ir.IRBuilder, kind: StructType, address: ir.Value, name: str
) -> ir.Value:
    struct = builder.bitcast(address, context.get_value_type(kind.pointee).as_pointer())
    field = builder.load(cgutils.gep_inbounds(builder, struct, 0, kind.pointee.fields.index(name)))
    # Only the kernel's Python wrapper writes the fields, and Numba never inlines the kernel into it.
    field.set_metadata("invariant.load", builder.module.add_metadata([]))
    return field


@extending.unbox(StructType)
def _unbox(kind: StructType, boxed: ir.Value, unboxing: NumbaObject) -> extending.NativeValue:
    builder = unboxing.builder
    struct = cgutils.alloca_once(builder, unboxing.context.get_value_type(kind.pointee))
    failed = cgutils.false_bit
    for index, field in enumerate(kind.pointee.types):
        item = unboxing.pyapi.tuple_getitem(boxed, index)
        place = cgutils.gep_inbounds(builder, struct, 0, index)
        if isinstance(field, StructType):
            nested = unboxing.unbox(field, item)
            builder.store(nested.value, place)
            failed = builder.or_(failed, nested.is_error)
        else:
            failed = builder.or_(failed, builder.call(_field_unboxer(field, unboxing), [item, place]))
    return extending.NativeValue(builder.bitcast(struct, cgutils.voidptr_t), is_error=failed)


def _field_unboxer(kind: types.Type, unboxing: NumbaObject) -> ir.Function:
    """A function that unboxes any field of this type, and returns whether it failed."""
    place = unboxing.context.get_value_type(kind).as_pointer()
    signature = ir.FunctionType(cgutils.bool_t, [unboxing.pyapi.pyobj, place])
    function = cgutils.get_or_insert_function(unboxing.builder.module, signature, f"unbox.{kind._code}")
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        # Python holds each array for the whole call, so none needs a reference count.
        api = unboxing.context.subtarget(enable_nrt=False).get_python_api(builder)
        native = api.to_native_value(kind, function.args[0])
        builder.store(native.value, function.args[1])
        builder.ret(native.is_error)
    return function
