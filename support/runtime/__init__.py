"""Devices, processes, data loading, checkpoints and logs."""
