"""Steps to one rank's batches, as the messages that travel."""
