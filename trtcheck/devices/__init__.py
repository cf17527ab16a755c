"""The GPU: its memory, streams and events, and what NVML says of it."""
