"""Where expected outputs come from. A reference judges nothing."""
