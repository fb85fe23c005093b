"""Text to token ids, exactly as the `transformers` tokenizer gives them."""
