"""torch's operators as an engine would compute them: each in float32, and rounded to the engine's precision.

A model that is simply cast to half precision fails on the types that an export has baked in, and TF32 has no type.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from trtcheck.core import HALVES, ROUNDOFF

HALF_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm", "addbmm", "convolution", "_convolution"}


def place_of(tensor: Tensor) -> int:
    """Gives the address of its storage, which views share."""
    return tensor.untyped_storage().data_ptr()


class Widened(TorchDispatchMode):
    """Whatever a model holds or asks for in half precision is float32."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.float() if value.dtype in HALF_TYPES else value
            return torch.float32 if isinstance(value, torch.dtype) and value in HALF_TYPES else value

        if operator.overloadpacket.__name__ == "_assert_tensor_metadata":
            return None
        args, kwargs = tree_map(wide, (args, kwargs or {}))
        return operator(*args, **kwargs)


class Rounding(TorchDispatchMode):
    """With a `salt` it is a probe."""

    def __init__(
        self,
        precision: str,
        *,
        salt: int | None = None,
        gain: float = 1,
        overflow: bool = False,
        exact: Iterable[Tensor] = (),
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call,unused-ignore]
        self._precision, self._gain, self._overflow = precision, gain, overflow
        self._random = None if salt is None else torch.Generator().manual_seed(salt)
        self._exact = set(map(place_of, exact))
        """What comes from whole numbers and constants alone, as a rotary embedding's angles do, stays in float32."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), plain_kernels(mkldnn=False), self:
            yield

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view:
            return operator(*args, **kwargs)
        operands = set(map(place_of, _floats((args, kwargs))))
        is_exact = operands <= self._exact
        if operator.overloadpacket.__name__ in _PRODUCTS and not is_exact:
            args = tree_map_only(Tensor, self.rounded, args)
        with plain_kernels(mkldnn=True):
            results = operator(*args, **kwargs)
        for result in _floats(results):
            if is_exact:
                self._exact.add(place_of(result))
            elif operator._schema.is_mutable or place_of(result) not in operands:  # noqa: SLF001
                self._exact.discard(place_of(result))
                if self._precision != "tf32":
                    result.copy_(self.rounded(result))
        return results

    def rounded(self, value: Tensor) -> Tensor:
        """In a probe the error is multiplied first. A value that the precision holds stays as it is."""
        if value.dtype != torch.float32:
            return value
        coarse = self._coarse(value)
        if self._random is None:
            return coarse
        factors = torch.randn(value.shape, generator=self._random).to(value.device)
        return self._coarse(value + self._gain * factors * (coarse - value).nan_to_num(0, 0, 0))

    def _coarse(self, value: Tensor) -> Tensor:
        if self._precision in HALVES:
            coarse = value.to(torch.float16 if self._precision == "fp16" else torch.bfloat16).float()
        else:
            mantissa, exponent = torch.frexp(value)
            coarse = torch.ldexp((mantissa / ROUNDOFF[self._precision]).round() * ROUNDOFF[self._precision], exponent)
        # A mask's -3.4e38 must not become -inf, and then NaN.
        keeps = ~coarse.isfinite() & (value.abs() > 1e30 if self._overflow else True)
        return torch.where(keeps, value, coarse)


@contextlib.contextmanager
def plain_kernels(*, mkldnn: bool | None = None) -> Iterator[None]:
    """Turns off attention's fast path, which hides its steps and gives zeros at padding as no exported graph does.

    mkldnn would hide the steps of an LSTM, but a convolution needs it for its speed. None leaves it as it is.
    """
    backends: Any = torch.backends
    before = backends.mkldnn.enabled, backends.mha.get_fastpath_enabled()
    if mkldnn is not None:
        backends.mkldnn.enabled = mkldnn
    backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        backends.mkldnn.enabled = before[0]
        backends.mha.set_fastpath_enabled(before[1])


def _floats(values: object) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.dtype == torch.float32]
