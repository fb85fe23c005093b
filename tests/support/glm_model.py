"""A small model that takes ChatGLM-6B's arguments and treats them as it does."""

from types import SimpleNamespace

import torch
from torch import nn

WIDTH = 32


class TinyGlm(nn.Module):
    """With `shifts=False` it takes labels that are already shifted, as in GLM's pretraining."""

    def __init__(self, vocab_size, shifts=True):
        super().__init__()
        torch.manual_seed(0)
        self.shifts = shifts
        self.words, self.places, self.steps = (nn.Embedding(size, WIDTH) for size in (vocab_size, 256, 256))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, vocab_size)

    def forward(self, input_ids, attention_mask, position_ids, labels=None):
        hidden = self.words(input_ids) + self.places(position_ids[:, 0]) + self.steps(position_ids[:, 1])
        for layer in self.layers:
            queries, keys, values = layer(hidden).chunk(3, dim=-1)
            scores = (queries @ keys.mT / WIDTH).masked_fill(attention_mask[:, 0], -10000.0)
            hidden = hidden + 4 * torch.tanh(scores.softmax(-1) @ values)
        logits = self.head(hidden)
        if labels is None:
            return SimpleNamespace(logits=logits)
        scored, labels = (logits[:, :-1], labels[:, 1:]) if self.shifts else (logits, labels)
        return SimpleNamespace(logits=logits, loss=nn.functional.cross_entropy(scored.mT, labels))

    @torch.no_grad()
    def generate(self, input_ids, attention_mask, position_ids, max_new_tokens):
        """Greedy. A new token sees what the last one sees, and itself, and only its second position rises."""
        for _ in range(max_new_tokens):
            written = self(input_ids, attention_mask, position_ids).logits[:, -1:].argmax(-1)
            input_ids = torch.cat([input_ids, written], dim=1)
            attention_mask = nn.functional.pad(attention_mask, (0, 1), value=True)
            attention_mask = torch.cat([attention_mask, attention_mask[:, :, -1:]], dim=2)
            attention_mask[:, :, -1, -1] = False
            position_ids = torch.cat([position_ids, position_ids[..., -1:] + torch.tensor([[0], [1]])], dim=2)
        return input_ids
