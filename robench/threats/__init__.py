"""Each module here adds a kind of threat to `robench.core.threat.THREATS`. None imports torch when it is imported."""
