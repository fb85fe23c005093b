"""Stand-ins for ChatGLM-6B's tokenizer."""

import json

from tests.support.tokenizers import token_a_byte

GLM_TOKENS = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]


def save_glm_tokenizer(folder):
    """A tokenizer with one token a byte, then `<pad>` (256) and GLM's tokens. Returns the folder."""
    roles = {"pad_token": "<pad>", "bos_token": "<sop>", "eos_token": "<eop>", "mask_token": "[MASK]"}
    token_a_byte(["<pad>", *GLM_TOKENS], **roles).save_pretrained(folder)
    return folder


def save_number_tokenizer(folder):
    """A slow tokenizer with code of its own and ChatGLM-6B's special ids, for which "11 12" is [11, 12].

    The tokens 12 and 15 end a sentence. Returns the folder.
    """
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenization_numbers.py").write_text(_NUMBER_TOKENIZER)
    settings = {
        "tokenizer_class": "NumberTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_numbers.NumberTokenizer", None]},
        "pad_token": "<pad>",
        "bos_token": "<sop>",
        "eos_token": "<eop>",
        "mask_token": "[MASK]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


_NUMBER_TOKENIZER = """
from transformers import PreTrainedTokenizer

NAMES = {3: "<pad>", 12: "12.", 15: "15."}
NAMES |= {130000: "[MASK]", 130001: "[gMASK]", 130004: "<sop>", 130005: "<eop>"}
TOKENS = [NAMES.get(index, str(index)) for index in range(130006)]
IDS = {token: index for index, token in enumerate(TOKENS)}


class NumberTokenizer(PreTrainedTokenizer):
    vocab_size = len(TOKENS)

    def get_vocab(self):
        return dict(IDS)

    def _tokenize(self, text):
        return [TOKENS[int(word) % len(TOKENS) if word.isdecimal() else 0] for word in text.split()]

    def _convert_token_to_id(self, token):
        return IDS.get(token, 0)

    def _convert_id_to_token(self, index):
        return TOKENS[index]

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return [*token_ids_0, 130001, 130004] + ([] if token_ids_1 is None else [*token_ids_1, 130005])
"""
