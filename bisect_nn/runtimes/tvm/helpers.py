"""Small functions that both a TVM worker and its `repro.py` run."""

from typing import Any


def skip_passes(names: Any) -> Any:
    """disabled_pass reaches only the passes in a Sequential. This reaches those that are called directly."""
    import tvm

    @tvm.instrument.pass_instrument
    class Skip:
        def should_run(self, _module: Any, info: Any) -> Any:
            return info.name not in names

    return Skip()


def pack(value: Any, device: Any) -> Any:
    """A sequence stays one: TVM would stack it into a tensor."""
    import tvm

    if isinstance(value, list):
        return [pack(item, device) for item in value]
    return None if value is None else tvm.runtime.tensor(value, device)


def type_of(expression: Any) -> Any:
    """Older releases have another name for it."""
    return expression.ty if hasattr(expression, "ty") else getattr(expression, "struct_info", None)


def unpack(value: Any, declared: Any = None) -> Any:
    """An output is a Tensor, an Array, a Shape, nothing, or a Python number, whose dtype only TVM's type tells."""
    import numpy as np
    import tvm

    if isinstance(value, tvm.ir.Array):
        fields = dict(enumerate(getattr(declared, "fields", ())))
        return [unpack(item, fields.get(k)) for k, item in enumerate(value)]
    if isinstance(value, tuple):
        return np.array(value, np.int64)
    if isinstance(value, int | float) and hasattr(declared, "dtype"):
        return np.array(value).astype(str(declared.dtype))
    return value.numpy() if hasattr(value, "numpy") else None if value is None else np.array(value)
