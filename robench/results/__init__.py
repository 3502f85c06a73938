"""Per-image records, their store, and statistics on them. Nothing here imports torch."""
