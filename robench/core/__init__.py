"""What every layer needs. Nothing here imports torch."""
