"""Running models over conditions, into records."""
