"""What trtcheck stores. Each format carries a version."""
