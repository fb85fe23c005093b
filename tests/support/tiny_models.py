"""A small Llama with a tokenizer of its own, and slow, obvious losses for it, one example at a time."""

import re

import torch
import torch.nn.functional as F
import transformers
from tokenizers import ByteLevelBPETokenizer

from tests.support.data import read_jsonl
from tests.support.training import EXAMPLES, VOCAB_SIZE, flat

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CHATS = [record["messages"] for record in read_jsonl(EXAMPLES / "data/chats.jsonl").values()]
PAIRS = list(read_jsonl(EXAMPLES / "data/preferences.jsonl").values())
QUESTIONS = [chat[0]["content"] for chat in CHATS]
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


class Tiny:
    def __init__(self, folder):
        specials = ["<pad>", "<end>", "<user>", "<assistant>", "<mask>"]
        engine = ByteLevelBPETokenizer()
        texts = [message["content"] for chat in CHATS for message in chat]
        engine.train_from_iterator(texts, vocab_size=VOCAB_SIZE, special_tokens=specials, show_progress=False)
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=engine._tokenizer,
            pad_token="<pad>",
            eos_token="<end>",
            mask_token="<mask>",
            chat_template=TEMPLATE,
        )
        self.folder = folder
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=VOCAB_SIZE,
            initializer_range=0.2,
            bos_token_id=None,
            eos_token_id=1,
            pad_token_id=0,
            **SIZES,
        )
        self.model = transformers.LlamaForCausalLM(config)
        self.start = flat(self.model.parameters())
        self.save(self.model, folder)

    def save(self, model, folder):
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        return folder

    def asked(self, rows):
        """The numbers of the chats in these rows. The two rows of a pair count once."""
        texts = self.tokenizer.batch_decode(rows) if rows else []
        found = [one for text in texts for one in re.findall("<user>(.*?)<end>", text)]
        return sorted({QUESTIONS.index(one) for one in found if one in QUESTIONS})

    def by_step(self, ranks):
        """The examples of each optimizer step of a run. No two ranks may share one."""
        steps = zip(*([self.asked(step.rows) for step in rank.steps] for rank in ranks), strict=True)
        merged = [sorted(number for share in step for number in share) for step in steps]
        assert all(len(set(step)) == len(step) for step in merged)
        return merged

    def loss(self, weights, numbers, pairs=False):
        """The mean over these chats' trained tokens (or the DPO loss of these pairs), and its gradient."""
        references = [self._margin(PAIRS[number], self.start).item() for number in numbers if pairs]
        self.model.zero_grad()
        if pairs:
            margins = torch.stack([self._margin(PAIRS[number], weights) for number in numbers])
            loss = -F.logsigmoid(0.1 * (margins - torch.tensor(references))).mean()
        else:
            loss = -torch.cat([self._log_probabilities(CHATS[number], weights) for number in numbers]).mean()
        loss.backward()
        return loss.item(), flat(parameter.grad for parameter in self.model.parameters())

    def _margin(self, pair, weights):
        chats = (
            [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair[answer]}]
            for answer in ("chosen", "rejected")
        )
        chosen, rejected = (self._log_probabilities(chat, weights).sum() for chat in chats)
        return chosen - rejected

    def _log_probabilities(self, chat, weights):
        torch.nn.utils.vector_to_parameters(
            self.start if weights is None else weights, self.model.parameters()
        )
        ids, trained = [], []
        for message in chat:
            turn = self.tokenizer.encode(f"<{message['role']}>{message['content']}<end>")
            ids += turn
            trained += [False] + [message["role"] == "assistant"] * (len(turn) - 1)
        ids = torch.tensor(ids)
        logits = self.model(ids[None]).logits[0]
        return -F.cross_entropy(logits[:-1], ids[1:], reduction="none")[torch.tensor(trained[1:])]
