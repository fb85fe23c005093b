"""What a client that was let in can't do: read beyond the data roots, or harm another's stream."""

import base64
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from batchwell import AccessError, BatchDataset, DataError, SpecError
from batchwell._describe.spec import to_spec
from batchwell._state import State
from batchwell_server.core.spec import read_spec
from batchwell_server.steps.position import dump_position, load_position
from tests.support.data import write_jsonl
from tests.support.glm import save_glm_tokenizer


@pytest.fixture
def spec(spec_in, folder):
    return spec_in(folder)


@pytest.fixture(scope="module")
def outside(server):
    """Beside the data root, under a name that starts like it."""
    (outside := server.data_root.with_name(server.data_root.name + "-private")).mkdir()
    write_jsonl(outside / "private.jsonl", [{"prompt": "confidential", "response": "confidential"}])
    save_glm_tokenizer(outside / "tokenizer")
    return outside


@pytest.fixture
def places(folder, outside):
    """Fills a name in, and checks afterwards that nobody called the port that it may name."""
    (folder / "linked").symlink_to(outside)
    (folder / "shards").mkdir()
    (folder / "shards/link.jsonl").symlink_to(outside / "private.jsonl")
    (folder / "borrowed").mkdir()
    for file in (outside / "tokenizer").iterdir():
        (folder / "borrowed" / file.name).symlink_to(file)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        web = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield {"inside": folder, "outside": outside, "beside": f"../{outside.name}", "web": web}
        assert not select.select([listener], [], [], 0)[0]


def rows(batches):
    return [batch["input_ids"].tolist() for batch in batches]


@pytest.mark.parametrize(
    ("keyword", "name"),
    [
        ("data", "{outside}/private.jsonl"),
        ("data", "{outside}/missing.jsonl"),
        ("data", "{outside}"),
        ("data", "{beside}/private.jsonl"),
        ("data", "{inside}/../{beside}/private.jsonl"),
        ("data", "{inside}/linked/private.jsonl"),
        ("data", "{inside}/shards/link.jsonl"),
        ("data", "{inside}/shards"),
        ("data", "{inside}/shards/*.jsonl"),
        ("data", "{inside}/*/private.jsonl"),
        ("data", "{beside}/*.jsonl"),
        ("data", "file://{outside}/private.jsonl"),
        ("data", "simplecache::file://{outside}/private.jsonl"),
        ("data", "{web}/private.jsonl"),
        ("tokenizer", "{outside}/tokenizer"),
        ("tokenizer", "{beside}/tokenizer"),
        ("tokenizer", "{inside}/linked/tokenizer"),
        ("tokenizer", "{inside}/borrowed"),
        ("tokenizer", "file://{outside}/tokenizer"),
        ("tokenizer", "{web}/tokenizer"),
    ],
)
def test_nothing_outside_the_data_roots_is_read(server, spec, places, keyword, name):
    with pytest.raises(AccessError) as refusal:
        list(BatchDataset(server.address, **spec | {keyword: name.format(**places)}))
    assert "confidential" not in str(refusal.value)


def test_one_source_outside_the_data_roots_refuses_a_mixture(server, spec, outside):
    mixture = {"in": {"data": spec.pop("data"), "weight": 1}, "out": {"data": str(outside), "weight": 1}}
    with pytest.raises(AccessError, match="data roots"):
        next(iter(BatchDataset(server.address, mixture=mixture, repeat=True, **spec)))


def resumed(server, spec, state, position):
    dataset = BatchDataset(server.address, **spec)
    dataset.load_state_dict(state | {"position": base64.b64encode(position).decode()})
    return rows(dataset)


def test_a_position_with_any_byte_damaged_is_refused(server, spec):
    state = next(iter(BatchDataset(server.address, **spec))).info.state
    position = State.from_dict(state).position
    for index, byte in enumerate(position):
        with pytest.raises(SpecError, match="damaged"):
            resumed(server, spec, state, position[:index] + bytes([byte ^ 1]) + position[index + 1 :])


@pytest.mark.parametrize("layout", ["pad", "bucket"])
def test_a_made_up_position_with_a_sound_checksum_harms_no_other_stream(server, spec, layout):
    spec |= {"layout": layout}
    calm = list(BatchDataset(server.address, **spec))
    state = calm[2].info.state
    position = State.from_dict(state).position
    sound = load_position(position, sources=1)
    [cursor] = sound.cursors
    server.redis.client.flushall()
    refused, checked = 0, read_spec(to_spec(spec | {"order": "streaming"}))
    offsets = [
        b"?",
        *map(
            msgspec.msgpack.encode, [(0, [], [], 1), (1 << 48, [], [], 1), (0, [1], [1], 1), (0, [], [], 0)]
        ),
    ]
    given = [
        b"?",
        *(
            msgspec.msgpack.encode([({"max_length": length, "layout": layout}, 1, number, 0, number, 3)])
            for length, layout, number in ((0, "pad", 1), (9, "?", 1), (9, "bucket", 1 << 48), (9, "pack", 0))
        ),
    ]
    for field in cursor.__struct_fields__:
        for value in {"offsets": offsets, "given": given}.get(field, (0, 1, 7, 1 << 48)):
            made_up = msgspec.structs.replace(
                sound, cursors=(msgspec.structs.replace(cursor, **{field: value}),)
            )
            try:
                resumed(server, spec, state, dump_position(made_up, checked))
            except (SpecError, DataError):
                refused += 1
    assert refused
    assert resumed(server, spec, state, position) == rows(calm[3:])
    assert rows(BatchDataset(server.address, **spec)) == rows(calm)


@pytest.mark.parametrize(
    "runaway",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    ],
)
@pytest.mark.parametrize("when", ["true", "messages[0].content == 'Say 7.'"])
def test_a_template_that_never_ends_fails_its_own_request_alone(server, spec, runaway, when):
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    prompt = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    task = {"sft": {"chat_template": f"{{% if {when} %}}{runaway}{{% endif %}}{turns}{prompt}"}}
    with ThreadPoolExecutor() as threads:
        neighbour = threads.submit(rows, BatchDataset(server.address, **spec))
        with pytest.raises((SpecError, DataError), match="template"):
            list(BatchDataset(server.address, **spec | {"task": task}))
    assert len(neighbour.result()) == 20
