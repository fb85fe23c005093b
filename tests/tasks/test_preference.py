import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import trl
from datasets import Dataset
from trl.trainer.dpo_trainer import DataCollatorForPreference, DPOTrainer
from trl.trainer.reward_trainer import DataCollatorForPreference as RewardCollator
from trl.trainer.reward_trainer import RewardTrainer

from batchwell import BatchwellError, DataError, SpecError
from tests.support.data import GPT2, SMOL, reference, shared, write_jsonl
from tests.support.records import encode_file
from tests.support.tasks import batch_of, dataset_of
from tests.support.templates import CHATML, TEMPLATES, call, result


def user(content):
    return {"role": "user", "content": content}


def reply(content):
    return {"role": "assistant", "content": content}


STRINGS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, or so they say."},
    {"prompt": "A word is spl", "chosen": "it here", "rejected": "endid"},
    {"prompt": "Ends in a space ", "chosen": "yes<|im_end|>", "rejected": "no</s>"},
    {"prompt": "天气", "chosen": "很好 and long " * 9, "rejected": ""},
    {"prompt": "One starts the other", "chosen": " so", "rejected": " so far"},
]
MESSAGES = [
    {"prompt": [user("Sky?")], "chosen": [reply("Blue.")], "rejected": [reply("Blue, no, green.")]},
    {
        "prompt": [{"role": "system", "content": "Be brief."}, user("Hi"), reply("Hello"), user("2+2?")],
        "chosen": [reply("\n4")],
        "rejected": [reply("5"), reply("No.")],
    },
]


def implicit(records):
    return [{key: record["prompt"] + record[key] for key in ("chosen", "rejected")} for record in records]


def from_trl(records, tokenizer, max_length=256, mode="keep_start", **extra):
    """What the DPO trainer's own preparation and collator make of the records."""
    tokenizer = reference(tokenizer)
    settings = SimpleNamespace(dataset_num_proc=None, max_length=max_length, truncation_mode=mode)
    dataset = Dataset.from_list([record | extra for record in records]).to_iterable_dataset()
    prepared = DPOTrainer._prepare_dataset(
        SimpleNamespace(_tokenizer=tokenizer), dataset, tokenizer, settings, ""
    )
    pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return as_lists(DataCollatorForPreference(pad, max_length, mode)(list(prepared)))


def as_lists(batch):
    return {key: value.tolist() for key, value in batch.items()}


@pytest.fixture(autouse=True)
def _state_for_trls_logger():
    from accelerate import PartialState

    PartialState(cpu=True)


@pytest.fixture
def preference(server, folder):
    def make(records, options=None, tokenizer=SMOL, max_length=256, **keywords):
        task = {"preference": options or {}}
        return batch_of(
            server, folder, records, tokenizer=tokenizer, task=task, max_length=max_length, **keywords
        )

    return make


@pytest.mark.parametrize("form", [list, implicit])
@pytest.mark.parametrize(
    ("records", "tokenizer"),
    [(STRINGS, SMOL), (STRINGS, GPT2), (STRINGS, "FacebookAI/roberta-base"), (MESSAGES, SMOL)],
)
def test_pairs_are_what_trl_makes_of_them(preference, records, tokenizer, form):
    assert as_lists(preference(form(records), tokenizer=tokenizer)) == from_trl(form(records), tokenizer)


@pytest.mark.parametrize(("overlong", "mode"), [("truncate", "keep_start"), ("truncate_left", "keep_end")])
def test_pairs_are_cut_and_dropped_as_in_trl(preference, overlong, mode):
    records = [*STRINGS, {"prompt": "long " * 9, "chosen": "a", "rejected": "b"}]
    batch = preference(records, max_length=8, overlong=overlong)
    assert as_lists(batch) == from_trl(records, SMOL, 8, mode)
    assert batch.info.loss_tokens == batch["completion_mask"][:, 1:].sum()


@pytest.mark.parametrize("name", ["qwen3", "llama3", "qwen2_5"])
def test_other_templates_with_tools_and_arguments_match_trl(preference, name):
    template = (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]
    records = [record | {"tools": json.dumps(tools)} for record in MESSAGES]
    batch = preference(records, {"chat_template": template, "template_args": {"enable_thinking": False}})
    arguments = {"chat_template": template, "enable_thinking": False}
    assert as_lists(batch) == from_trl(records, SMOL, chat_template_kwargs=arguments)


def test_published_pairs_match_trl(preference):
    records = json.loads(shared("data/as-published/rasbt_instruction_preference.json").read_text())[:200]
    prompts = ["\n\n".join(filter(None, (record["instruction"], record["input"]))) for record in records]
    plain = [
        {"prompt": prompt, "chosen": record["chosen"], "rejected": record["rejected"]}
        for prompt, record in zip(prompts, records, strict=True)
    ]
    assert as_lists(preference(records)) == from_trl(plain, SMOL)


def test_strings_beside_messages_or_with_a_template_become_turns(preference):
    (chat,) = implicit(MESSAGES[:1])
    strings = {"prompt": "Sky?", "chosen": "Blue.", "rejected": "Blue, no, green."}
    forms = [strings, strings | chat, strings | {"prompt": [user("Sky?")]}, MESSAGES[0] | {"prompt": "Sky?"}]
    assert as_lists(preference(forms, {"chat_template": True})) == from_trl(MESSAGES[:1] * 4, SMOL)
    assert as_lists(preference(forms[1:])) == from_trl(MESSAGES[:1] * 3, SMOL)


def test_a_pair_stays_on_one_rank_and_filler_has_no_completion(server, folder):
    records = [{"prompt": f"{number} is", "chosen": " good", "rejected": " bad bad"} for number in range(7)]
    tokenizer, numbers = reference(GPT2), []
    for rank in range(2):
        keywords = {"tokenizer": GPT2, "task": "preference", "batch_size": 2, "shuffle": True}
        for batch in dataset_of(server, folder, records, rank=rank, world_size=2, **keywords):
            texts = tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True)
            for row, filler in enumerate(batch.info.filler):
                assert batch["completion_mask"][row::2].sum(1).tolist() == ([0, 0] if filler else [2, 3])
                if not filler:
                    numbers.append(number := int(texts[row][0]))
                    assert texts[row::2] == [f"{number} is good", f"{number} is bad bad"]
    assert sorted(numbers) == list(range(7))


def test_left_padding_adds_positions_and_scores_no_token_that_follows_a_pad(preference):
    batch = preference([{"chosen": "a", "rejected": "b c"}], tokenizer=GPT2, padding_side="left")
    assert batch["position_ids"].tolist() == [[0, 0, 1], [0, 1, 2]]
    assert batch["completion_mask"].tolist() == [[0, 0, 1], [0, 1, 1]]


@pytest.mark.parametrize(
    ("record", "keywords", "error", "message"),
    [
        (STRINGS[0], {"layout": "pack"}, SpecError, "by their rows"),
        (STRINGS[0], {"tokenizer": GPT2, "options": {"system": "Hi"}}, SpecError, "has no chat template"),
        ({"prompt": "a", "chosen": "b"}, {}, BatchwellError, "rejected"),
        (MESSAGES[0], {"tokenizer": GPT2}, DataError, "line 1: .*need the option chat_template"),
        (STRINGS[0] | {"system": "Hi"}, {}, DataError, "chat_template=True makes a chat of it"),
        ({"chosen": [reply("a")], "rejected": [reply("b")]}, {}, DataError, "it has no prompt"),
    ],
)
def test_bad_input_is_refused_with_its_cause(preference, record, keywords, error, message):
    with pytest.raises(error, match=message):
        preference([record], **keywords)


TOOL_CALL = {"role": "assistant", "content": "", "tool_calls": [call(1, "Oslo")]}
# It gathers its messages in a variable, so its turns can't be traced.
GATHERING = (
    "{% set ns = namespace(text='') %}{% for m in messages %}"
    "{% set ns.text = ns.text ~ m.role ~ ': ' ~ m.content ~ '|' %}{% endfor %}{{ ns.text }}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.mark.parametrize(
    ("template", "answer", "trained"),
    [
        (CHATML, [reply("5"), user("Sure?"), reply("No.")], "5<|im_end|>No.<|im_end|>\n"),
        (CHATML, [reply("5"), user("Sure?")], "5<|im_end|>"),
        (CHATML, [user("Well?"), reply("No.")], "No.<|im_end|>\n"),
        (
            TEMPLATES["qwen2_5"],
            [TOOL_CALL, result(1, "Rain"), reply("Wet.")],
            '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
            "Wet.<|im_end|>\n",
        ),
        (GATHERING, [reply("5"), user("Sure?"), reply("No.")], "5|user: |assistant: No.|"),
    ],
)
def test_only_the_assistants_turns_of_an_answer_have_loss(tmp_path, template, answer, trained):
    record = {"prompt": [user("2+2?")], "chosen": answer, "rejected": answer}
    path = write_jsonl(tmp_path / "pairs.jsonl", [record])
    assert encode_file(Path(path), "preference", {"chat_template": template}).trained == [
        f"{trained}\n{trained}"
    ]


def test_margins_are_those_of_trls_reward_trainer(preference):
    records = [
        record | {"margin": margin} for record, margin in zip(STRINGS, (3, 0.25, 0, 1e-3, 7), strict=True)
    ]
    tokenizer, settings = reference(SMOL), SimpleNamespace(dataset_num_proc=None, max_length=16)
    rows = Dataset.from_list(records).to_iterable_dataset()
    prepared = list(RewardTrainer._prepare_dataset(None, rows, tokenizer, settings, ""))
    expected = as_lists(RewardCollator(tokenizer.pad_token_id)(prepared))
    batch = as_lists(preference(records, max_length=16, overlong="drop"))
    assert len(prepared) == 4 and batch == expected | {"completion_mask": batch["completion_mask"]}


def test_reference_log_probabilities_are_those_of_trls_collator(preference):
    numbers = {"ref_chosen_logps": -12.625, "ref_rejected_logps": -0.1}
    assert as_lists(preference([one | numbers for one in STRINGS])) == from_trl(STRINGS, SMOL, **numbers)


def test_a_batch_has_a_margin_if_any_record_has_and_log_probabilities_if_all_have(server, folder, caplog):
    extras = [
        {},
        {},
        {"margin": "2.5", "ref_chosen_logps": -1},
        {"margin": "wide"},
        *[{"ref_chosen_logps": -2}] * 2,
    ]
    keywords = {"tokenizer": GPT2, "task": "preference", "batch_size": 2}
    dataset = dataset_of(server, folder, [STRINGS[0] | extra for extra in extras], **keywords)
    numbers = [{key: value.tolist() for key, value in batch.items() if value.ndim == 1} for batch in dataset]
    assert numbers == [{}, {"margin": [2.5, 0]}, {"ref_chosen_logps": [-2, -2]}]
    assert dataset.stats()["unused"] == {"margin": 1}
    warning = '"margin" is not used in 1 record, and it looks like a number for the loss'
    assert warning in caplog.text
    caplog.clear()
    [old] = dataset_of(server, folder, [STRINGS[0] | {"margin": 1}], **keywords, order="legacy")
    assert "margin" not in old and warning in caplog.text
