"""Conversations to the text that `apply_chat_template` gives, and the spans that the assistant wrote.

`chat.Chat` is the way in. docs/templates.md describes the method.
"""
