"""Devices, processes, seeds and memory."""
