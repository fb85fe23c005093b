"""The words that people bring from other tools lead to ours."""

import pytest

from batchwell import BatchDataset, SpecError
from batchwell._describe.spec import to_spec
from tests.support.data import SMOL, write_jsonl
from tests.support.templates import CHATML


@pytest.mark.parametrize(
    ("keyword", "hint"),
    [
        ("filter", "where="),
        ("packing", 'Pass layout="pack"'),
        ("system", 'task={"sft": {"system": ...}}'),
        ("chat_template", 'task={"sft": {"chat_template": ...}}'),
        ("dataset_text_field", 'Pass columns={"text": ...}'),
        ("max_seq_length", "Pass max_length"),
        ("max_lenght", 'Did you mean "max_length"?'),
        ("colour", '"colour". Choose from'),
    ],
)
def test_an_unknown_keyword_leads_somewhere(keyword, hint):
    with pytest.raises(SpecError) as refusal:
        to_spec({keyword: 1})
    assert hint in str(refusal.value)


@pytest.mark.parametrize(
    ("keywords", "hint"),
    [
        ({"task": "dpo"}, 'Did you mean "preference"?'),
        ({"task": {"sft": {"assistant_only_loss": True}}}, "trains only the replies by default"),
        ({"task": {"sft": {"max_seq_length": 8}}}, "Pass max_length"),
        ({"overlong": "keep_end"}, 'Did you mean "truncate_left"?'),
        ({"columns": {"completion": "response"}}, 'Did you mean "response"?'),
        ({"columns": {"response": "response"}, "ignore": "response"}, "Take it out of one"),
    ],
)
def test_an_unknown_value_leads_somewhere(server, folder, keywords, hint):
    data = write_jsonl(folder / "a.jsonl", [{"prompt": "Q", "response": "A"}])
    spec = {"data": data, "tokenizer": SMOL, "task": "sft", "max_length": 64, "batch_size": 1}
    with pytest.raises(SpecError) as refusal:
        list(BatchDataset(server.address, **spec | keywords))
    assert hint in str(refusal.value)


def test_a_template_is_read_from_its_file_as_an_editor_saved_it(tmp_path):
    path = tmp_path / "chat.Jinja"
    path.write_bytes(CHATML.replace("\n", "\r\n").encode("utf-8-sig"))
    for given in (path, str(path)):
        assert to_spec({"task": {"sft": {"chat_template": given}}}).task.options["chat_template"] == CHATML
    with pytest.raises(SpecError, match=r"other\.jinja can't be read: No such file"):
        to_spec({"task": {"sft": {"chat_template": tmp_path / "other.jinja"}}})
