"""One epoch in figures."""
