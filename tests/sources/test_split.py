from tests.support.sources import CHAT, PAIR, PROMPT, documents, read, read_skipping, read_texts, save


def test_the_splits_hold_everything_once_and_the_rest_is_counted(tmp_path):
    path = save(tmp_path / "a.jsonl", documents(2000))
    train, counts = read_skipping(path, split="train", validation_share=0.1, chunk_bytes=999)
    held_out = read(path, split="validation", validation_share=0.1)
    assert sorted(train + held_out, key=str) == sorted(documents(2000), key=str)
    assert 160 < len(held_out) < 240
    assert counts == {"read": 2000, "skipped.other_split": len(held_out)}


def test_the_split_never_changes(tmp_path):
    path = save(tmp_path / "a.txt", "\n".join("abcdefghijklmnop"))
    assert "".join(read_texts(path, split="validation", validation_share=0.5)) == "bdfhij"


def test_copies_of_a_record_share_a_side_whatever_their_format_and_other_columns(tmp_path):
    sides = []
    for number, name in enumerate(["a.jsonl", "b.csv.gz", "c.parquet"]):
        path = save(tmp_path / name, [record | {"id": number} for record in documents(200)[::-1]])
        sides.append(read_texts(path, split="validation", validation_share=0.3))
    assert sides[0] == sides[1] == sides[2] != []


def test_a_question_is_on_one_side_for_every_task_and_reply(tmp_path):
    questions = [f"Question {at}" for at in range(200)]
    table = save(
        tmp_path / "a.jsonl", [{"question": one, "chosen": "A", "rejected": "B"} for one in questions]
    )
    turns = [[("system", "S"), ("human", one), ("gpt", "C")] for one in questions]
    talks = [{"conversations": [{"from": who, "value": words} for who, words in some]} for some in turns]
    held_out = {"split": "validation", "validation_share": 0.3}

    asked = [record["prompt"] for record in read(table, PROMPT, **held_out)]
    assert 40 < len(asked) < 80
    assert [record["prompt"] for record in read(table, PAIR, **held_out)] == asked
    assert [
        record["prompt"] for record in read(table, CHAT, columns={"response": "chosen"}, **held_out)
    ] == asked
    chats = read(save(tmp_path / "b.jsonl", talks), CHAT, **held_out)
    assert [record["messages"][1]["content"] for record in chats] == asked
