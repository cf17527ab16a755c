"""Half-precision models, as the double's builder makes them. Its package is no part of a run on a GPU."""

import runpy
from pathlib import Path

narrowed = runpy.run_path(str(Path(__file__).parent / "double/tensorrt/network.py"))["narrowed"]
