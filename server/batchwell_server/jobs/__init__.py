"""A spec resolved against files and a tokenizer, and the stages run for it through cache and workers."""
