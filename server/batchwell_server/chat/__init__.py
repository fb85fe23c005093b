"""Conversations to the text that `apply_chat_template` gives, and the spans that the assistant wrote.

`chat.Chat` is the way in. docs/templates.md describes the method. Below it:

- `choice` picks a `template`, which `probe` tries out to learn its `dialect` and the `edges` of its replies.
- `tracing` renders in the `sandbox`. `loss` makes spans of the trace, under the `checks`, less the untrained
  `pieces` of a message. `omissions` finds what else of a record the text lacks.
- `inference` puts a single reply after its generation prompt.
- For speed, `plans` runs the template once for each of the `outlines`, on `placeholders`. `watching` sees
  that the result holds for any text, and `bulk` fills many conversations into one plan.
"""
