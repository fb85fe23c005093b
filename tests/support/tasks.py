"""A few records through a real server, and small models to give the batches to."""

import uuid

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from batchwell import BatchDataset
from tests.support.data import write_jsonl


def dataset_of(server, folder, records, **keywords):
    """The records in file order, and unless `batch_size` says otherwise all in one batch."""
    data = write_jsonl(folder / f"{uuid.uuid4().hex}.jsonl", records)
    keywords = {"max_length": 64, "batch_size": len(records), "shuffle": False} | keywords
    keywords["tokenizer"] = str(keywords["tokenizer"])
    return BatchDataset(server.address, data=data, **keywords)


def batch_of(server, folder, records, **keywords):
    (batch,) = dataset_of(server, folder, records, **keywords)
    return batch


def as_lists(batch):
    return {key: value.tolist() for key, value in batch.items()}


def pairs(*prompts_and_responses):
    return [{"prompt": prompt, "response": response} for prompt, response in prompts_and_responses]


def seen(mask):
    """For each row of a 4D mask, a string a query with 1 for each key that it sees."""
    visible = mask[:, 0] == 0
    return [["".join(str(int(key)) for key in query) for query in row] for row in visible.tolist()]


def tiny_llama(vocab_size, attention="sdpa", initializer_range=0.2):
    """Its weights are large enough for every visible token to move the logits."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=vocab_size,
        initializer_range=initializer_range,
        attn_implementation=attention,
        bos_token_id=None,
        eos_token_id=None,
        **sizes,
    )
    return LlamaForCausalLM(config).eval()
