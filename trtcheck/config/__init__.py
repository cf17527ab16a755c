"""The settings of trtcheck.toml, and finding the engines that they apply to."""
