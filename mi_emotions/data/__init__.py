"""Table readers and the bundled texts."""
