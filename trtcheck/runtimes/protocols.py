"""What the checks ask of an engine, or of what stands in its place."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from trtcheck.core import Arithmetic, Array, Closing, Finding, PlanFacts, Profile, ProfiledLayer, Signature, Tensors
from trtcheck.runtimes.device.gpu import Device

Inputs = Mapping[str, Any]
"""A caller's arrays may be those of any library."""
Guarded = tuple[dict[str, Array], list[Finding]]
"""It holds a call's outputs, and what it did to memory that it must not have."""
Listener = Callable[[str, Collection[str], Array], None]
"""It takes a tensor between two layers: its name in TensorRT, the ONNX nodes that may have made it, and its values."""
Cache = Literal["none", "shared", "twins", "copy"]
"""It says where a context keeps the kernels that it compiles. With "none" it is cold.

"twins" is for contexts that stand in for a reference, and so must get no kernel that another call has had a say in.
"copy" starts as "shared", and is for contexts that are alive together: TensorRT-RTX 1.6 crashes if those share one.
"""


class Stopwatch(Protocol):
    """Times are in milliseconds."""

    method: str

    @property
    def enqueue(self) -> float:
        """Gives the host's time for one launch."""

    def batch(self) -> list[float]:
        """Times a few more calls."""


class Context(Closing, Protocol):
    """Holds the state that a runtime keeps from one call to the next."""

    profile: Profile

    def set_profile(self, profile: int | Profile) -> None: ...

    def run(self, inputs: Inputs, *, cast: bool = False) -> dict[str, Any]: ...

    def guarded_run(self, inputs: Tensors) -> Guarded: ...

    def capture(self, inputs: Tensors) -> Callable[[Tensors], Guarded]:
        """Records a call as a CUDA graph, to replay with other values. Raises RunError if that cannot be done."""

    def stopwatch(self, inputs: Tensors, *, graph: bool) -> AbstractContextManager[Stopwatch]: ...

    def profile_layers(self, inputs: Tensors) -> list[ProfiledLayer]:
        """Gives the layers in the order in which they run. The context stays slow afterwards, so this comes last."""
        return []

    def listen(self, inputs: Tensors, listener: Listener) -> dict[str, Array]:
        """Runs a twin, which waits for the listener after each layer."""
        return self.run(inputs)


class Runtime(Closing, Protocol):
    """This is a loaded engine, or what stands in its place."""

    runtime: str
    """It names the library, its version and the device, for people to read."""
    library: str
    """This Python module runs it."""
    environment: Mapping[str, str]
    signature: Signature
    profiles: tuple[Profile, ...]
    profiles_are_guessed: bool = False
    gpu: Device | None = None
    has_cache: bool = False
    """Its contexts compile kernels, which warm ones share."""
    facts: PlanFacts | None = None
    """Only a plan has them."""

    def context(self, profile: int | Profile = 0, *, settled: bool = False, cache: Cache = "none") -> Context:
        """A `settled` one has from its first call the kernels that it would otherwise swap in later."""

    def loaded_again(self) -> "Runtime":
        """Gives a copy whose weights lie elsewhere in memory. Its "copy" contexts start with this one's kernels."""
        return self

    def empty_cache(self) -> None:
        """Later warm contexts share nothing with earlier ones."""
        return None

    def arithmetic(self) -> Arithmetic:
        """Gives what it shows of how it computes."""

    def device_memory(self, profile: int) -> int | None:
        """Gives the bytes of scratch memory that a context needs."""
        return None
