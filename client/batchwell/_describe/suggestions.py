"""Suggest what an unknown name may mean: it may be another tool's term, or a typo."""

import difflib
from collections.abc import Collection


def _table(*rows: tuple[str, str]) -> dict[str, str]:
    return {word: hint for words, hint in rows for word in words.split()}


def _option(task: str, setting: str) -> str:
    return f'It is an option of the task: task={{"{task}": {{{setting}}}}}.'


# Names of settings in TRL, transformers, datasets, Axolotl, LLaMA-Factory and ms-swift.
_SETTINGS = _table(
    ("filter filter_fn filters", 'Pass an expression, such as where="score >= 3".'),
    (
        "map formatting_func preprocess",
        'Pass a template, as in columns={"text": "{{ title }}: {{ body }}"}, or a transform.',
    ),
    ("packing sample_packing neat_packing pack padding_free", 'Pass layout="pack".'),
    ("group_by_length", 'Pass layout="bucket".'),
    ("padding pad_to_sequence_len", "Batches are padded to their longest row, and to pad_to_multiple_of."),
    (
        "max_seq_length max_seq_len seq_length seq_len sequence_len sequence_length cutoff_len block_size "
        "max_len model_max_length context_length",
        "Pass max_length.",
    ),
    ("truncation truncation_mode truncation_side truncation_strategy", "Pass overlong."),
    ("dataset_text_field text_field text_column text_column_name", 'Pass columns={"text": ...}.'),
    ("field_messages messages_field", 'Pass columns={"messages": ...}.'),
    ("remove_columns ignore_columns", "Pass ignore."),
    ("dataset datasets train_dataset data_files data_dir data_path dataset_path path files", "Pass data."),
    ("model model_name model_name_or_path base_model tokenizer_name processing_class", "Pass tokenizer."),
    ("per_device_train_batch_size micro_batch_size train_batch_size", "Pass batch_size."),
    ("drop_last dataloader_drop_last", 'Pass last_step="drop".'),
    ("test_size val_size val_set_size split_dataset_ratio", "Pass split and validation_share."),
    ("buffer_size shuffle_buffer_size", "Pass shuffle_window, in bytes."),
    ("probabilities interleave_probs", "Pass a mixture, with a weight for each source."),
    (
        "num_workers num_proc dataset_num_proc streaming",
        "Leave it out: the server streams, with its own workers.",
    ),
    ("stage objective", "Pass task."),
    ("system system_prompt system_message default_system", _option("sft", '"system": ...')),
    ("chat_template template chat_template_path chat_template_jinja", _option("sft", '"chat_template": ...')),
    ("template_args chat_template_kwargs enable_thinking", _option("sft", '"template_args": {...}')),
    ("train_on roles_to_train mask_history", _option("sft", '"train_on": "last"')),
    ("train_on_inputs train_on_prompt", _option("sft", '"train_on": "all"')),
    ("assistant_only_loss completion_only_loss", "Leave it out: sft trains only the replies by default."),
    ("generate add_generation_prompt", _option("sft", '"generate": True')),
    ("mlm_probability mask_prob", _option("mlm", '"mask_prob": ...')),
)
# For each setting, other tools' words for its values.
_CHOICES = {
    "task": _table(
        ("dpo orpo simpo cpo ipo rm reward reward_modeling", "preference"),
        ("pt pretrain pretraining clm lm causal_lm language_modeling completion", "causal"),
        ("chat instruct instruction finetune supervised chat_template", "sft"),
        ("translation summarization text2text", "seq2seq"),
        ("masked_lm fill_mask bert", "mlm"),
    ),
    "layout": _table(("packing packed bfd ffd", "pack"), ("wrapped", "concat"), ("longest padding", "pad")),
    "overlong": _table(
        ("keep_start right", "truncate"), ("keep_end left", "truncate_left"), ("delete skip", "drop")
    ),
    "train_on": _table(("completion completions response responses", "assistant"), ("last_round", "last")),
    "format": _table(("txt", "text"), ("ndjson jsonlines", "jsonl"), ("feather ipc", "arrow")),
    "role in columns": _table(
        ("instruction question query input source", "prompt"),
        ("completion output answer target", "response"),
        ("conversations conversation chat", "messages"),
        ("thinking reasoning_content", "reasoning"),
        ("chat_template_kwargs", "template_args"),
    ),
}
# A name that is less similar than this is not a typo: "filter" is not "isolate".
_LIKENESS = 0.7


def hint_for(kind: str, name: str, choices: Collection[str]) -> str:
    """Return a hint with a leading space, or "". `kind` is "keyword", "sft option", "task" or the like.

    >>> hint_for("task", "DPO", ["sft", "preference"]), hint_for("keyword", "packing", ["layout"])
    (' Did you mean "preference"?', ' Pass layout="pack".')
    """
    word = name.lower().replace("-", "_")
    if (ours := _CHOICES.get(kind, {}).get(word)) in choices:
        return f' Did you mean "{ours}"?'
    if word in _SETTINGS and word not in choices and kind.endswith(("keyword", "option")):
        return f" {_SETTINGS[word]}"
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=_LIKENESS)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""
