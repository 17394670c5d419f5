"""`pytest -p metal_paths` sends mlx-lm and mlx-vlm down the paths that they take on a Mac.

Only their models are told that Metal is there. mlx-vlm's RoPE kernels become the portable
code that it keeps for their gradients. Any other kernel gives zeros, which is enough to
trace a model, and to compare it with its patched copy.
"""

import functools
import importlib
import inspect

import mlx.core as mx

MODEL_CODE = ("mlx_lm.models", "mlx_lm.kernels", "mlx_vlm.models", "mlx_vlm.kernels")


def for_their_code(owner, name, stand_in):
    real = getattr(owner, name)

    @functools.wraps(real)
    def choose(*arguments, **options):
        caller = inspect.currentframe().f_back
        is_theirs = caller.f_globals.get("__name__", "").startswith(MODEL_CODE)
        is_theirs |= caller.f_code.co_name == "can_run_metal"
        return (stand_in if is_theirs else real)(*arguments, **options)

    setattr(owner, name, choose)


def blank_kernel(*, inputs, output_shapes, output_dtypes, **_):
    arrays = [x for x in inputs if isinstance(x, mx.array)]
    outputs = list(map(mx.zeros, output_shapes, output_dtypes))
    return mx.depends(outputs, arrays)


for_their_code(mx.metal, "is_available", lambda: True)
for_their_code(mx, "default_device", lambda: mx.Device(mx.gpu))
for_their_code(mx.fast, "metal_kernel", lambda *_, **__: blank_kernel)

# Only now, since it asks for Metal as it is imported.
rope_utils = importlib.import_module("mlx_vlm.models.rope_utils")
assert rope_utils._HAS_METAL
rope_utils._fast_mrope_apply = lambda _, *arrays: rope_utils._mrope_apply(*arrays)
rope_utils._fast_rotary_apply = lambda _, *arrays, **options: (
    rope_utils._precomputed_rotary(*arrays[:4], **options)
)
