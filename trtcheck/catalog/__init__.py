"""Engines, their configuration, and their tensors and profiles as frozen values."""
