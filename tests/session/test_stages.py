"""The page on which the worker notes its stage."""

import itertools

from trtcheck.session import stages
from trtcheck.session.stages import Stage, StatusPage


def test_a_page_that_is_half_written_is_never_taken_for_a_stage(tmp_path):
    posted = [stages.STARTING, stages.REFERENCE, stages.CREATING, Stage("running the engine", 1, "x float32[1,8]")]
    (path := tmp_path / "log").write_bytes(bytes(StatusPage.SIZE))
    with path.open("r+b", buffering=0) as file:
        page = StatusPage(file.fileno())
        assert page.read() == (-1, stages.STARTING)
        pages = []
        for stage in posted:
            page.post(stage)
            assert page.read()[1] == stage
            pages.append(path.read_bytes())
        for (old, new), cut in itertools.product(itertools.permutations(pages, 2), range(80)):
            file.seek(0)
            file.write(new[:cut] + old[cut:])
            assert page.read()[1] in posted
