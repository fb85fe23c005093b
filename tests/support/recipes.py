"""Runs the post-training programs of docs/guides/, and each library's own trainer beside them."""

import re
from dataclasses import dataclass, field
from unittest import mock

import datasets
import torch
import transformers

from batchwell import SpecError
from tests.support.data import BERT, ROOT, read_jsonl, reference
from tests.support.training import flat

_GUIDES = "".join((ROOT / f"docs/guides/{name}.md").read_text() for name in ("preferences", "encoders"))
# Each section's program, by its heading.
RECIPES = {
    section.partition("\n")[0]: program
    for section in _GUIDES.split("\n## ")
    for program in re.findall(r"(?s)```python\n((?:import|from) .*?)```", section)
}
_SETTINGS = {
    "learning_rate": 1e-2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "disable_tqdm": True,
}


@dataclass
class Result:
    losses: list = field(default_factory=list)
    batches: list = field(default_factory=list)
    accuracy: float = 0
    # Of each call of the reward function: every row's prompt ids and answer.
    calls: list = field(default_factory=list)
    weights: list = field(default_factory=list)


def save_bert(folder, width, dropout):
    """Of one layer, with random weights and BERT's own tokenizer."""
    torch.manual_seed(0)
    sizes = {
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.BertConfig(
        hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **sizes
    )
    transformers.BertModel(config).save_pretrained(folder)
    reference(BERT).save_pretrained(folder)
    return folder


def _watched(train):
    """`train` trains, and gives the variables of its program."""
    result, step = Result(), transformers.Trainer.training_step

    def training_step(trainer, model, inputs, *others):
        if hasattr(inputs, "items"):
            result.batches.append({key: one.tolist() for key, one in inputs.items() if torch.is_tensor(one)})
        return step(trainer, model, inputs, *others)

    transformers.set_seed(0)  # For a new head.
    with mock.patch.object(transformers.Trainer, "training_step", training_step):
        variables = train()
    trainer = variables["trainer"]
    result.losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    result.accuracy, result.calls = variables.get("accuracy"), variables.get("calls")
    result.weights = flat(trainer.model.parameters()).tolist() if result.calls else []
    return result


def follow(title, name, data, output, *, edits=None, steps=3, shuffle=False, settings=None):
    """`edits` are replacements for patterns in the recipe."""
    source = RECIPES[title].replace("BatchDataset(", f"BatchDataset(shuffle={shuffle}, ")
    for old, new in (edits or {}).items():
        source, count = re.subn(old, new, source)
        assert count, f"{title} has no {old!r}"
    settings = _SETTINGS | {"max_steps": steps} | (settings or {})
    variables = {"name": name, "data": data, "output": output, "settings": settings, "calls": []}
    return _watched(lambda: exec(source, variables) or variables)


def follow_each(runs, output):
    """Several recipes in one launch, each a title, a model, data and edits. A refusal is a result."""
    results = []
    for title, name, data, edits in runs:
        try:
            results.append(follow(title, str(name), data, output, edits=edits, steps=2))
        except SpecError as error:
            results.append(str(error))
    return results


def reinforce(title, name, data, output, *, edits, settings=None, resume=None):
    edits = edits | {
        r"answer, \*\*_\):": "answer, prompt_ids, **_):\n    calls.append(list(zip(prompt_ids, answer)))",
        r"train\(\)": f"train({resume and f'{output}/checkpoint-{resume}'!r})",
    }
    settings = {"max_completion_length": 4, "save_strategy": "steps"} | (settings or {})
    return follow(title, name, data, output, edits=edits, steps=4, shuffle=True, settings=settings)


def beside_the_library(title, name, data, output, edits=None):
    ours = follow(title, name, data, output, edits=edits)
    if title == "Reward models":
        for batch in ours.batches:
            del batch["completion_mask"]
    # A stream keeps its order in every trainer.
    records = datasets.Dataset.from_list(list(read_jsonl(data).values())).to_iterable_dataset()
    settings = _SETTINGS | {"output_dir": output, "max_steps": 3, "per_device_train_batch_size": 4}

    def train():
        trainer = _OWN_TRAINERS[title](name, records, settings)
        trainer.train()
        return {"trainer": trainer}

    return ours, _watched(train)


def _trl(kind, **more):
    def make(name, records, settings):
        import trl

        args = getattr(trl, f"{kind}Config")(**settings, **more)
        trainer = getattr(trl, f"{kind}Trainer")(name, args=args, train_dataset=records)
        trainer.data_collator.pad_to_multiple_of = None
        # Its own precomputing would overwrite the records' numbers.
        trainer.precompute_ref_logps = "ref_chosen_logps" in records.column_names
        return trainer

    return make


def _classifier(name, records, settings):
    tokenizer, first = transformers.AutoTokenizer.from_pretrained(name), next(iter(records))["label"]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=1 if isinstance(first, float) else 3
    )
    rows = records.map(lambda one: tokenizer(one["text"], one["text_pair"], truncation=True, max_length=64))
    args = transformers.TrainingArguments(**settings)
    return transformers.Trainer(model, args, train_dataset=rows, processing_class=tokenizer)


def _tagger(name, records, settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def align(record):
        encoded = tokenizer(record["tokens"], is_split_into_words=True)
        words = zip([None, *encoded.word_ids()], encoded.word_ids(), strict=False)
        return {
            **encoded,
            "labels": [-100 if at in (None, last) else record["tags"][at] for last, at in words],
        }

    model = transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=3)
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    return transformers.Trainer(
        model, transformers.TrainingArguments(**settings), collator, records.map(align)
    )


def _embedder(name, records, settings):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = st.SentenceTransformer(name)
    # The launcher makes a process group even for one rank. There it would drop the short last batch.
    args = st.SentenceTransformerTrainingArguments(**settings, accelerator_config={"dispatch_batches": False})
    args.dataloader_drop_last = False
    return st.SentenceTransformerTrainer(model, args, records, loss=MultipleNegativesRankingLoss(model))


_OWN_TRAINERS = {
    "Reward models": _trl("Reward"),
    "KTO": _trl("KTO"),
    "DPO from stored log-probabilities": _trl("DPO"),
    "Classifiers": _classifier,
    "Taggers": _tagger,
    "Embeddings": _embedder,
}
