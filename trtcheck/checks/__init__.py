"""One module for each check, with a function `run(job)`. The order here is the order of the tests."""

CHECKS = ("signature", "accuracy", "sequence", "batch", "concurrency", "cuda_graph", "golden", "timing")
# These search until their examples, or their share of the time budget, are used up.
SEARCHES = ("accuracy", "sequence")
