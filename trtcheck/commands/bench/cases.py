"""The shapes that `bench` times."""

from trtcheck.cases import corners
from trtcheck.cases.space import spell
from trtcheck.core import Case, Shape, pick_profile, show_shape, tightest
from trtcheck.core.errors import ConfigError
from trtcheck.harness.run import CheckRun


def cases_for(engine: CheckRun, shapes: dict[str, Shape], index: int | None) -> list[Case]:
    profiles = engine.description.profiles if index is None else (pick_profile(engine.description.profiles, index),)
    if not shapes:
        return [case for profile in profiles for case in corners.bounds(engine.space(profile.index), 0)]
    space = engine.space(tightest(profiles, shapes).index)
    pairs = (zip(space.feeds[name].sizes, shape, strict=True) for name, shape in shapes.items())
    wanted = {dim: length for pair in pairs for dim, length in pair if isinstance(dim, str)}
    sizes = space.corner("opt", **{dim.name: wanted[dim.name] for dim in space.free if dim.name in wanted})
    for name, shape in shapes.items():
        if spell(space.feeds[name].sizes, space.resolve(sizes)) != shape:
            rules = "; ".join(map(str, space.dims.values()))
            raise ConfigError(f"{name} cannot be {show_shape(shape)} here. Valid sizes: {rules}.")
    return [space.case(sizes, 0, "given")]
