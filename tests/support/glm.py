"""Stand-ins for ChatGLM-6B's tokenizer."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

GLM_TOKENS = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]


def save_glm_tokenizer(folder):
    """A tokenizer with one token a byte, then `<pad>` (256) and GLM's tokens. Returns the folder."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", *GLM_TOKENS])
    roles = {"pad_token": "<pad>", "bos_token": "<sop>", "eos_token": "<eop>", "mask_token": "[MASK]"}
    PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    return folder
