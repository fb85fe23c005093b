"""What every stage stands on: ragged arrays, examples, randomness and the checked spec."""
