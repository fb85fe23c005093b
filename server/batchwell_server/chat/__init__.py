"""Render conversations as `apply_chat_template` does, and find the spans that the assistant wrote.

`chat.Chat` is the entry point, and docs/templates.md describes the method. It uses these modules:

- `choice` picks a `template`. `probe` renders test conversations with it, to learn which message format it
  expects (`dialect`) and how its replies start and end (`edges`).
- `tracing` renders in the `sandbox`, and records what each turn printed. `loss` turns that trace into spans,
  verifies them with `checks`, and removes the untrained `pieces` of a message. `omissions` finds the other
  parts of a record that are missing from the text.
- `inference` puts a single reply after its generation prompt.
- For speed, `plans` runs the template once per conversation structure (`outlines`), with `placeholders` for
  the texts. `watching` ensures that the result is valid for any text, and `bulk` fills many conversations
  into one plan.
"""
