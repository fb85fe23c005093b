"""Tokenizers of the kinds that can't be downloaded in tests, and text that is hard on them."""

import json
import random
import sys
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from batchwell_server.tokenizer.bundle import Locator
from batchwell_server.tokenizer.loading import load_candidates
from batchwell_server.tokenizer.tokenizer import Tokenizer as ServerTokenizer

ROBERTA = "FacebookAI/roberta-base"
CHINESE_BERT = "google-bert/bert-base-chinese"

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PIECES = [
    *"   \n\n\t\r.,!'\"-_=(aeTé1900²½٣中文あ한🙂▁ĠſİΣ",
    *"\x00\x04\x1c\x85\xa0\u0301\u0323\u180e\u200d\u2028\u212b\u3000\ufeff",
    *["  ", "\n\n", "the", " the", " whale", "ing", "'s", "'LL", "2024", "e\u0301"],
]


def random_texts(seed, count, extra=()):
    """Awkward pieces, `extra` ones and any character of Unicode. Two texts in three hold only a few kinds."""
    rng = random.Random(seed)

    def character():
        code = rng.randrange(rng.choice([0x100, 0x3000, 0x20000, sys.maxunicode]))
        return chr(code) if not 0xD800 <= code < 0xE000 else ""

    def text():
        pieces = [*rng.sample(_PIECES, rng.choice([4, 8, len(_PIECES)])), " ", *extra, character()]
        return "".join(rng.choices(pieces, k=rng.randrange(30)))

    return [text() for _ in range(count)]


def load_tokenizer(name, folder, added_tokens, trust_remote_code):
    """What the loader and a worker do, in one process."""
    locator = Locator(
        name=name, folder=folder, added_tokens=added_tokens, trust_remote_code=trust_remote_code
    )
    return load_candidates(locator).choose()._bundle


@cache
def load(name, folder=None):
    """The server's tokenizer, which may run its own code."""
    return ServerTokenizer(load_tokenizer(name, folder, (), trust_remote_code=True))


def byte_level(split=None, **options):
    last = pre_tokenizers.ByteLevel(**{"add_prefix_space": False, "use_regex": split is None} | options)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(split), "isolated"), last]) if split else last


def token_a_byte(special_tokens, **roles):
    """A `transformers` tokenizer whose special tokens follow the 256 bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def save_bpe(folder, pre_tokenizer=None, normalizer=None, added=(), byte_fallback=False):
    """A small BPE with the special tokens <s> and </s>, trained so that its merges cover `random_texts`."""
    backend = Tokenizer(models.BPE())
    if normalizer:
        backend.normalizer = normalizer
    if pre_tokenizer:
        backend.pre_tokenizer = pre_tokenizer
    alphabet = {"limit_alphabet": 50} if byte_fallback else {}
    letters = [] if byte_fallback else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=letters, show_progress=False, **alphabet)
    backend.train_from_iterator(random_texts(0, 1500), trainer)
    if byte_fallback:
        definition = json.loads(backend.to_str())
        vocab = definition["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
        definition["model"]["byte_fallback"] = True
        backend = Tokenizer.from_str(json.dumps(definition))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(list(added))
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(
        folder
    )
    return folder


def save_slow(folder):
    """Like ChatGLM-6B's: Python code of its own, and pieces in SentencePiece's style."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenization_pieces.py").write_text(_SLOW_CODE)
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *"▁abcdefghijklmnopqrstuvwxyz<>/.中文",
        "▁the",
        "▁wh",
        "ale",
        "ing",
        "he",
    ]
    (folder / "pieces.txt").write_text("\n".join(pieces), encoding="utf-8")
    settings = {
        "tokenizer_class": "PieceTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_pieces.PieceTokenizer", None]},
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


_SLOW_CODE = """
import re
from pathlib import Path

from transformers import PreTrainedTokenizer


class PieceTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "pieces.txt"}

    def __init__(self, vocab_file, **settings):
        self.pieces = Path(vocab_file).read_text(encoding="utf-8").split()
        longest_first = sorted(self.pieces[3:], key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) + "|.", re.DOTALL)
        super().__init__(**settings)

    @property
    def vocab_size(self):
        return len(self.pieces)

    def get_vocab(self):
        return {piece: index for index, piece in enumerate(self.pieces)}

    def _tokenize(self, text):
        return self.pattern.findall("▁" + text.replace(" ", "▁"))

    def _convert_token_to_id(self, token):
        return self.pieces.index(token) if token in self.pieces else 0

    def _convert_id_to_token(self, index):
        return self.pieces[index]

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return [1, *token_ids_0]
"""

_SPACE = normalizers.Replace(" ", "▁")
_FLAGGED = [
    AddedToken("<left>", lstrip=True, special=True),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("ing", single_word=True),
    AddedToken("é1", normalized=True),
]
_DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level()])

# By the family that they stand for: the engine that each must get, and the arguments of `save_bpe`.
KINDS = {
    "qwen": ("fast", (byte_level(QWEN_SPLIT), normalizers.NFC())),
    "llama3": ("fast", (byte_level(QWEN_SPLIT.replace(r"\p{N}|", r"\p{N}{1,3}|")),)),
    "unusual_split": ("fast", (byte_level(QWEN_SPLIT.replace(r"\p{N}|", r"\p{N}{1,2}|")),)),
    "word_class": ("tokenizers", (byte_level(r"\w+|\s+"),)),
    "starcoder": ("digits", (_DIGITS,)),
    "stripping": ("fast", (byte_level(), normalizers.NFC(), _FLAGGED)),
    "prefix_space": ("fast", (byte_level(add_prefix_space=True),)),
    "gemma": ("fast", (None, _SPACE, (), True)),
    "llama2_legacy": ("fast", (None, normalizers.Sequence([normalizers.Prepend("▁"), _SPACE]), (), True)),
    "llama2": ("tokenizers", (pre_tokenizers.Metaspace(prepend_scheme="first", split=False), None, (), True)),
}
