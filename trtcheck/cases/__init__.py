"""What a valid input is, and how a recipe becomes tensors."""
