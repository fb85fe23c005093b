"""`preview` and `stats`, with images."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support.cli import blocks, output
from tests.support.data import ROOT
from tests.support.images import chat, picture, records, reference, save_parquet


@pytest.fixture
def flags(server):
    return {
        "task": "sft",
        "max_length": 512,
        "processor": "true",
        "env": {"BATCHWELL_ADDRESS": server.address},
    }


@pytest.mark.parametrize(("name", "size"), [("qwen2_5_vl", (84, 56)), ("idefics3", (32, 32))])
def test_preview_shows_each_image_in_its_place(name, size, tiny, flags, folder):
    data = [{"messages": chat(0, 2), "images": [picture(seed, size) for seed in range(2)]}]
    flags |= {
        "data": save_parquet(folder / "chats.parquet", data),
        "tokenizer": tiny(name).folder,
        "layout": "pack",
    }
    flags |= {"processor": '{"do_resize": false}'} if name == "idefics3" else {}
    [block] = blocks(output("preview", **flags))
    image = rf"\[image {size[0]}x{size[1]}, \d tokens\]"
    assert re.search(rf"{image}<\S+>What is in number 0\?<\S+>{image}<\S+>And this\?", block)

    output("preview", html=folder / "page.html", **flags)
    thumbnails = re.findall(r'<img src="data:image/png;base64,(.*?)"', (folder / "page.html").read_text())
    for thumbnail, file in zip(thumbnails, data[0]["images"], strict=True):
        assert np.array_equal(*(Image.open(io.BytesIO(one)) for one in (base64.b64decode(thumbnail), file)))


def test_stats_counts_images_and_their_share_of_the_tokens(tiny, flags, folder):
    vlm, data = tiny("qwen2_5_vl"), records([1, 0, 3])
    flags |= {"data": save_parquet(folder / "chats.parquet", data), "tokenizer": vlm.folder}
    expected = reference(vlm.processor, [one["messages"] for one in data], [one["images"] for one in data])
    share = int(expected["mm_token_type_ids"].sum()) / int(expected["attention_mask"].sum())
    report = json.loads(output("stats", "--json", **flags))
    assert (report["images"], report["image_share"]) == (4, share)
    assert re.search(rf"images +4 +{share:.1%} of the tokens", output("stats", **flags))


@pytest.mark.slow
def test_the_guides_program_runs(server, monkeypatch):
    shutil.copytree(ROOT / "examples/data", server.data_root / "examples/data", dirs_exist_ok=True)
    monkeypatch.setenv("BATCHWELL_ADDRESS", server.address)
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/images.md").read_text(), re.DOTALL)
    exec(program, names := {})
    assert names["batch"]["input_ids"].shape == (1, 4096)
    assert names["batch"]["pixel_values"].shape[2:] == (3, 512, 512)
