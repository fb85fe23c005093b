"""Builds one rank's batches from the planned steps, as the messages that are sent to the trainer."""
