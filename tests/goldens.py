"""What the tests of goldens share."""

NOISE = "y *= 1 + {} * np.sin(1e4 * y)"


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
