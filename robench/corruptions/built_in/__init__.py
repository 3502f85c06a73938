"""Each module here adds its corruptions to the registry."""
