"""Each function gives the raw records as their library prepares them, and its collator."""

import tempfile
from functools import partial
from types import SimpleNamespace

import datasets
import transformers
from accelerate import PartialState
from trl.trainer import kto_trainer, reward_trainer

datasets.disable_progress_bars()
PartialState(cpu=True)  # For TRL's logger.


def _tokenizer(spec):
    return transformers.AutoTokenizer.from_pretrained(spec["tokenizer"])


def each_reply(raw, spec):
    tokenizer = _tokenizer(spec)
    render = partial(tokenizer.apply_chat_template, return_dict=False)

    def rows(batch):
        pairs = [
            (len(render(chat[:at], add_generation_prompt=True)), render(chat[: at + 1])[: spec["max_length"]])
            for chat in batch["messages"]
            for at, message in enumerate(chat)
            if message["role"] == "assistant"
        ]
        labels = [([-100] * prompt + ids[prompt:])[: len(ids)] for prompt, ids in pairs]
        return {"input_ids": [ids for _, ids in pairs], "labels": labels}

    prepared = raw.map(rows, batched=True, remove_columns=raw.column_names)
    return prepared, transformers.DataCollatorForSeq2Seq(tokenizer)


def rewards(raw, spec):
    tokenizer, args = _tokenizer(spec), SimpleNamespace(dataset_num_proc=None, max_length=spec["max_length"])
    prepared = reward_trainer.RewardTrainer._prepare_dataset(None, raw, tokenizer, args, "train")
    collator = reward_trainer.DataCollatorForPreference(tokenizer.pad_token_id)
    return prepared.select_columns(["chosen_ids", "rejected_ids", "margin"]), collator


def kto(raw, spec):
    tokenizer, length = _tokenizer(spec), spec["max_length"]
    args = SimpleNamespace(
        dataset_num_proc=None, max_length=length, per_device_train_batch_size=spec["batch_size"]
    )
    trainer = SimpleNamespace(_tokenizer=tokenizer, calculate_KL=True)
    prepared = kto_trainer.KTOTrainer._prepare_dataset(trainer, raw, tokenizer, args, "eval")
    collator = kto_trainer.DataCollatorForUnpairedPreference(tokenizer.pad_token_id, length)
    return prepared.remove_columns(["prompt", "completion"]), collator


def classification(raw, spec):
    tokenizer = _tokenizer(spec)
    encode = partial(tokenizer, truncation=True, max_length=spec["max_length"])
    prepared = raw.map(encode, input_columns="text", batched=True, remove_columns="text")
    return prepared, transformers.DataCollatorWithPadding(tokenizer)


def token_classification(raw, spec):
    tokenizer = _tokenizer(spec)

    def align(record):
        encoded = tokenizer(
            record["tokens"], is_split_into_words=True, truncation=True, max_length=spec["max_length"]
        )
        words = zip([None, *encoded.word_ids()], encoded.word_ids(), strict=False)
        return {
            **encoded,
            "labels": [-100 if at in (None, last) else record["tags"][at] for last, at in words],
        }

    prepared = raw.map(align, remove_columns=raw.column_names)
    return prepared, transformers.DataCollatorForTokenClassification(tokenizer)


def embedding(raw, spec):
    """Its collator takes texts, so it tokenizes in every epoch. It does not keep repeated texts apart."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.data_collator import SentenceTransformerDataCollator

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        transformers.BertModel(transformers.BertConfig(**sizes)).save_pretrained(folder)
        _tokenizer(spec).save_pretrained(folder)
        model = SentenceTransformer(folder, device="cpu")
    return raw, SentenceTransformerDataCollator(model.preprocess)
