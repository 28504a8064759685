"""Makes Triton's interpreter compute what a GPU does."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

FP8 = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
FP8 |= {tl.float8e4b8: torch.float8_e4m3fnuz, tl.float8e5b16: torch.float8_e5m2fnuz}


def mend():
    convert, dot, patch_tensor = (
        interpreter._convert_float,
        interpreter.InterpreterBuilder.create_dot,
        interpreter._patch_lang_tensor,
    )

    def convert_rounding(data, source, result, rounding):
        """Round as a GPU does. The interpreter's cast to bf16 truncates, and some of its casts to FP8 are wrong."""
        if (source, result) == (tl.float32, tl.bfloat16):
            return torch.from_numpy(np.array(data)).bfloat16().view(torch.uint16).numpy()
        if (source, result) == (tl.bfloat16, tl.float32):
            return data.astype(np.uint32) << 16
        if source == tl.float32 and result in FP8:
            limit = torch.finfo(FP8[result]).max
            return torch.from_numpy(np.array(data)).clamp(-limit, limit).to(FP8[result]).view(torch.uint8).numpy()
        return convert(data, source, result, rounding)

    def widened(builder, x):
        if x.dtype.scalar not in FP8:
            return builder.cast_impl(x, tl.float32)
        values = torch.from_numpy(np.array(x.data)).view(FP8[x.dtype.scalar]).float()
        return interpreter.TensorHandle(values.numpy(), tl.float32)

    def dot_widening(self, a, b, *rest):
        """Widen the operands first, because the interpreter's dot multiplies the bit patterns of bf16."""
        return dot(self, widened(self, a), widened(self, b), *rest)

    def load_unfilled(self, pointers, mask, other, *rest, **options):
        """Fill masked lanes with all ones, a NaN in each float type, because a GPU may leave anything there."""
        if other is None:
            kind = pointers.get_element_ty()
            dtype = np.dtype(interpreter._get_np_dtype(kind))
            other = interpreter.TensorHandle(np.full(pointers.data.shape, -1, f"i{dtype.itemsize}").view(dtype), kind)
        return load(self, pointers, mask, other, *rest, **options)

    def patch_tensor_index(tensor, scope):
        """Triton 3.6 calls int() on a 1-D array for a loop bound, which NumPy 2.4 refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def call_device_function(self, *args, **kwargs):
        """Patch the language once per module. The interpreter does so on each call, which is half of a test's time."""
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            return call(self, *args, **kwargs)
        return self.rewrite()(*args, **kwargs)

    call, patched = interpreter.InterpretedFunction.__call__, set()
    interpreter.InterpretedFunction.__call__ = call_device_function
    load = interpreter.InterpreterBuilder.create_masked_load
    interpreter.InterpreterBuilder.create_masked_load = load_unfilled
    interpreter._convert_float = convert_rounding
    interpreter.InterpreterBuilder.create_dot = dot_widening
    interpreter._patch_lang_tensor = patch_tensor_index
    # The interpreter tests each integer sum and product for overflow, and uses the answer only in debug mode.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    # Masked lanes may hold anything, and a GPU does not warn of what comes of them.
    np.seterr(all="ignore")
