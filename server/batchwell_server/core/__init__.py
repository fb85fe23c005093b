"""What all stages share: ragged arrays, examples, randomness and the checked spec."""
