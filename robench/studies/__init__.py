"""A whole grid of trainings and measurements, on one machine or on Slurm."""
