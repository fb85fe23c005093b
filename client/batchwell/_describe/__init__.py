"""What to ask for: keywords to a spec."""
