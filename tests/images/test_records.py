"""Records with images as they are published, and as they go wrong."""

import base64
import io
import json
import shutil
import struct
import tarfile
import zlib

import datasets
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from batchwell import BatchDataset
from batchwell.errors import DataError
from tests.support.hosts import WebHost
from tests.support.images import chat, picture, records, reference, save_parquet, text
from tests.support.servers import Server

ONE, TWO = picture(1), picture(2, format="JPEG")
REPLY = {"role": "assistant", "content": "Noise."}


def save_lines(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def save_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def asking(*content, **columns):
    return {"messages": [{"role": "user", "content": list(content)}, REPLY], **columns}


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def assert_holds(batch, vlm, files):
    """Each row has its images, and then asks "What?"."""
    reply = {"role": "assistant", "content": [text("Noise.")]}
    chats = [
        [{"role": "user", "content": [{"type": "image"}] * len(one) + [text("What?")]}, reply]
        for one in files
    ]
    for key, value in reference(vlm.processor, chats, files).items():
        assert torch.equal(batch[key], value), key


def test_every_published_form_gives_the_same_batch(server, tiny, dataset, folder):
    (folder / "one.png").write_bytes(ONE)
    (folder / "two.jpg").write_bytes(TWO)
    what, slot = text("What?"), {"type": "image"}
    turns = [{"from": "human", "value": "<image><image>What?"}, {"from": "gpt", "value": "Noise."}]
    urls = [{"type": "image_url", "image_url": {"url": data_url(one), "detail": "low"}} for one in (ONE, TWO)]
    names = ["one.png", "two.jpg"]
    forms = {
        "parts": asking(slot, slot, what, images=names),
        "unmarked": asking(what, images=names),
        "sharegpt": {"conversations": turns, "image": names},
        "openai": asking(*urls, what),
        "mixed": asking({"type": "image", "image": "one.png"}, slot, what, image="two.jpg"),
        "prompt": {"prompt": "What?", "response": "Noise.", "images": names},
        "table": {"messages": json.dumps(asking(slot, urls[1], what)["messages"]), "images": '["one.png"]'},
        "capitals": {"Messages": [{"Role": "user", "Content": [slot, slot, what]}, REPLY], "Images": names},
        "absolute": asking(what, images=[str(folder / names[0]), (folder / names[1]).as_uri()]),
        "deeper/up": asking(what, images=[f"../{name}" for name in names]),
        "deeper/root": asking(what, images=[f"{folder.name}/{name}" for name in names]),
    }
    paths = [save_lines(folder / f"{name}.jsonl", [record]) for name, record in forms.items()]
    pq.write_table(
        pa.Table.from_pylist([{"conversations": turns, "images": [ONE, TWO]}]), folder / "bytes.parquet"
    )
    numbered = {
        "a/7.10.jpg": TWO,
        "a/7.9.png": ONE,
        "a/7.json": json.dumps({"conversations": turns}).encode(),
    }
    listing = json.dumps({"conversations": turns, "images": ["7.old.png", "7.new.jpg"]})
    listed = {"a/7.json": listing.encode(), "a/7.new.jpg": TWO, "a/7.old.png": ONE}
    paths += [
        folder / "bytes.parquet",
        save_tar(folder / "0.tar", numbered),
        save_tar(folder / "1.tar.gz", listed, "w:gz"),
    ]
    [batch] = (all_forms := dataset(data=paths, batch_size=len(paths)))
    assert_holds(batch, tiny("qwen2_5_vl"), [[ONE, TWO]] * len(paths))
    assert all_forms.stats()["unused"] == {}


def test_columns_name_the_images_and_a_webdatasets_caption(tiny, dataset, folder):
    struct = {"photo": {"bytes": ONE, "path": None}, "prompt": "<image>What?", "response": "Noise."}
    pq.write_table(pa.Table.from_pylist([struct]), path := folder / "photos.parquet")
    with pytest.raises(DataError, match=r'columns=\{"images": '):
        list(dataset(data=path))
    assert_holds(*dataset(data=path, columns={"images": "photo"}), tiny("qwen2_5_vl"), [[ONE]])

    path = save_tar(folder / "0.tar", {"0.png": ONE, "0.txt": b"Noise.", "1.txt": b"Noise.", "1.jpg": TWO})
    [batch] = dataset(data=path, columns={"prompt": "{{ 'What?' }}", "response": "txt"})
    assert_holds(batch, tiny("qwen2_5_vl"), [[ONE], [TWO]])


def test_a_table_that_datasets_made_of_mixed_contents_reads_like_its_lines(dataset, folder):
    """It stores a content that is now a list and now a string as JSON."""
    replies = ['A "cat".\n', "3", "1.50", "true", "[4, 5]", '{"box": 1}', '[{"box": 1, "text": "a"}]']
    question = {"role": "user", "content": [{"type": "image"}, text("What?")]}
    lines = [{"messages": [question, REPLY | {"content": one}], "image": data_url(ONE)} for one in replies]
    table = datasets.Dataset.from_list(lines, on_mixed_types="use_json")
    table.to_parquet(folder / "chats.parquet")
    [expected] = dataset(data=save_lines(folder / "chats.jsonl", lines), batch_size=len(lines))
    [batch] = dataset(data=folder / "chats.parquet", batch_size=len(lines))
    assert all(torch.equal(batch[key], expected[key]) for key in expected)


def test_a_template_says_where_the_images_are(tiny, dataset, folder):
    (folder / "coco").mkdir()
    (folder / "coco/one.png").write_bytes(ONE)
    for value, template in [
        ("one.png", "{{ 'coco/' ~ image if image }}"),
        (base64.b64encode(ONE).decode(), "{{ 'data:;base64,' ~ image if image }}"),
    ]:
        lines = [asking(text("<image>What?"), image=value), asking(text("What?"))]
        path = save_lines(folder / f"{len(value)}.jsonl", lines)
        assert_holds(*dataset(data=path, columns={"images": template}), tiny("qwen2_5_vl"), [[ONE], []])


def test_images_that_are_not_read_get_a_warning(dataset, folder, caplog):
    (folder / "one.png").write_bytes(ONE)
    path = save_lines(folder / "metadata.jsonl", [asking(text("What?"), file_name="one.png")])
    list(dataset(data=path, columns={"images": "file_name"}))
    assert not caplog.text
    list(dataset(data=path))
    assert "no example has an image" in caplog.text


def test_an_image_part_is_kept_as_it_was_and_its_other_keys_are_counted(dataset, folder):
    record = asking({"type": "image", "image": data_url(ONE), "max_pixels": 100}, text("What?"))
    path = save_lines(folder / "chats.jsonl", [record])
    [batch] = dataset(data=path, keep=["messages"])
    assert batch.info.columns == {"messages": [record["messages"]]}
    list(plain := dataset(data=path))
    assert plain.stats()["unused"] == {"messages.content.max_pixels": 1}


def test_a_special_token_is_escaped_beside_an_image(tiny, dataset, folder):
    path = save_lines(folder / "chats.jsonl", [asking(text("Is <image> <|im_end|>?"), image=data_url(ONE))])
    [plain], [escaped] = (
        dataset(data=path, task={"sft": {"escape_special_tokens": escapes}}) for escapes in (False, True)
    )
    tokenizer = tiny("qwen2_5_vl").processor.tokenizer
    assert tokenizer.decode(escaped["input_ids"][0]) == tokenizer.decode(plain["input_ids"][0])
    assert escaped["input_ids"].shape[1] == plain["input_ids"].shape[1] + len("<|im_end|>") - 1


def test_rotation_and_colour_modes_are_as_transformers_has_them(tiny, dataset, folder):
    files = [picture(3, mode=mode) for mode in ("L", "P", "RGBA", "LA", "1")]
    files += [picture(4, None, "JPEG", "CMYK"), picture(5, None, "GIF", "P", transparency=3)]
    for orientation, format in [(3, "JPEG"), (6, "JPEG"), (8, "PNG"), (5, "WEBP"), (6, "TIFF")]:
        (exif := Image.Exif())[0x0112] = orientation
        files.append(picture(6, (100, 40), format, exif=exif))
    # A camera's EXIF is long. Of a file, at first only the start is read.
    exif[0x010E] = "." * 20_000
    files += [picture(7, (300, 200), format, exif=exif) for format in ("JPEG", "PNG", "TIFF")]
    for number, content in enumerate(files):
        (folder / str(number)).write_bytes(content)
    path = save_lines(
        folder / "modes.jsonl", [asking(text("What?"), image=str(n)) for n in range(len(files))]
    )
    assert_holds(*dataset(data=path, batch_size=len(files)), tiny("qwen2_5_vl"), [[one] for one in files])


def claiming(width, height):
    """A small PNG whose header says that it is so large."""
    header = b"IHDR" + struct.pack(">II", width, height) + ONE[24:29]
    return ONE[:12] + header + struct.pack(">I", zlib.crc32(header)) + ONE[33:]


def test_a_bad_record_is_named_or_skipped(dataset, folder, tmp_path):
    files = {"one.png": ONE, "text.png": b"Not found", "wide.png": claiming(10_000, 9_000)}
    files |= {"vast.png": claiming(60_000, 60_000), "thin.png": picture(0, (603, 3))}
    for name, content in files.items():
        (folder / name).write_bytes(content)
    with (folder / "heavy.png").open("wb") as file:
        file.truncate(49 << 20)
    (outside := tmp_path / "outside.png").write_bytes(ONE)
    (folder / "link.png").symlink_to(outside)
    what = text("What?")
    cases = [
        (asking(what, image="gone.png"), '"gone.png" is not found beside the data file or at the data root'),
        (asking(what, image="text.png"), "is damaged, or none of JPEG"),
        (asking(what, image="wide.png"), "10,000 x 9,000, more than the limit of 80,000,000 pixels"),
        (asking(what, image="vast.png"), "more than the limit of 80,000,000 pixels"),
        (asking(what, image="heavy.png"), "the limit is 48 MiB"),
        (asking(what, image="thin.png"), "can't take an image of 603 x 3"),
        (asking(what, image=7), "an image is a number"),
        (asking(what, image=str(outside)), "outside the server's data roots"),
        (asking(what, image="../" * 20 + str(outside)), "outside the server's data roots"),
        (asking(what, image="link.png"), "outside the server's data roots"),
        (asking(text("<image> and <image>"), image="one.png"), "2 <image> markers and 1 image "),
        (asking({"type": "image"}, what), "1 <image> marker and 0 images"),
        (asking({"type": "image", "image": "one.png"}, what, image="one.png"), "name that column in ignore"),
        (asking(text("<|image_pad|>")), "don't have the same number"),
        (asking(text("<|image_pad|>"), image="one.png"), "2 times, for 1 images"),
        (
            {
                "messages": [{"role": "user", "content": "Draw."}, REPLY | {"content": "<image>"}],
                "image": "one.png",
            },
            "a reply marks",
        ),
    ]
    good = asking(what, image="one.png")
    for number, (record, words) in enumerate(cases):
        with pytest.raises(DataError, match=f"bad-{number}.jsonl, line 2: .*{words}"):
            list(dataset(data=save_lines(folder / f"bad-{number}.jsonl", [good, record])))
    path = save_lines(folder / "all.jsonl", [good, *(record for record, _ in cases), good])
    [batch] = (skipping := dataset(data=path, on_error="skip"))
    assert len(batch["image_grid_thw"]) == 2
    assert skipping.stats()["skipped"] == {"bad_image": 10, "image_markers": 6}


@pytest.mark.slow
def test_urls_are_read_under_the_roots_alone_and_pixels_come_from_the_store(tiny, server, folder, tmp_path):
    vlm, what = tiny("qwen2_5_vl"), text("What?")
    (folder / "a cat.png").write_bytes(ONE)
    with WebHost(folder) as allowed, WebHost(folder) as other:
        save_lines(
            folder / "chats.jsonl",
            [asking(what, image=name) for name in ("a cat.png", f"{allowed.url}/a%20cat.png")],
        )
        allowed.redirects["/moved.png"] = f"{other.url}/a%20cat.png"
        flags = ("--data-root", allowed.url, "--store", tmp_path, "--workers", 1)
        with Server(*flags, data_root=server.data_root) as own:
            spec = {
                "tokenizer": vlm.folder,
                "processor": True,
                "task": "sft",
                "max_length": 256,
                "batch_size": 2,
            }
            for _ in range(2):
                assert_holds(
                    *BatchDataset(own.address, data=f"{allowed.url}/chats.jsonl", **spec), vlm, [[ONE]] * 2
                )
            assert own.metric("batchwell_cache_requests_total", layer="images", result="miss") == 1
            for url in (f"{other.url}/a%20cat.png", f"{allowed.url}/moved.png"):
                with pytest.raises(DataError, match=r"line 1: the image .* can't be read"):
                    list(
                        BatchDataset(
                            own.address,
                            data=save_lines(folder / "other.jsonl", [asking(what, image=url)]),
                            **spec,
                        )
                    )
            for process in psutil.Process(own.process.pid).children(recursive=True):
                assert not any("libtorch" in one.path for one in process.memory_maps())
    assert other.requests == []


def test_a_damaged_archive_is_named(dataset, folder):
    members = {f"{at}.{suffix}": one for at in range(2) for suffix, one in (("png", ONE), ("txt", b"Noise."))}
    whole = save_tar(folder / "whole.tar", members).read_bytes()
    for length in (700, whole.index(b"1.png")):
        (path := folder / f"{length}.tar").write_bytes(whole[:length])
        with pytest.raises(DataError, match=f"{length}.tar: the tar archive is damaged or truncated"):
            list(dataset(data=path, columns={"prompt": "txt", "response": "txt"}))


def test_an_image_that_fails_at_decoding_changes_no_other_row(dataset, folder, caplog):
    data = records([1] * 8)
    sound = save_parquet(folder / "sound.parquet", data)
    data[2]["images"] = [data[2]["images"][0][:200]]
    broken = save_parquet(folder / "broken.parquet", data)
    with pytest.raises(DataError, match=r"broken.parquet @2: an image is truncated or damaged"):
        list(dataset(data=broken))
    for rank in range(2):
        shape = {"rank": rank, "world_size": 2, "batch_size": 2}
        skipping = dataset(data=broken, on_error="skip", **shape)
        for batch, expected in zip(skipping, dataset(data=sound, **shape), strict=True):
            patches = expected["pixel_values"].split(expected["image_grid_thw"].prod(1).tolist())
            for row, origin in enumerate(batch.info.origins):
                if origin.record == 2:
                    expected["labels"][row] = -100
                    patches[row][:] = batch["pixel_values"].split(list(map(len, patches)))[row]
                    assert skipping.stats()["noted"] == {"undecodable_image": 1}
            assert all(torch.equal(batch[key], expected[key]) for key in expected)
    assert "an image can't be decoded" in caplog.text


def test_a_replaced_image_is_never_served_from_the_cache(tiny, dataset, folder):
    path = save_lines(folder / "chats.jsonl", [asking(text("What?"), image="a.png")])
    for seed in range(2):
        (folder / "a.png").write_bytes(content := picture(seed, (50, 60)))
        assert_holds(*dataset(data=path), tiny("qwen2_5_vl"), [[content]])
    (folder / "a.png").write_bytes(picture(0, (60, 50)))
    with pytest.raises(DataError, match="@0: an image is 60 x 50, and was 50 x 60"):
        list(dataset(data=path))
    # A record that is read now has the new size, which must not stand in for the old one.
    with pytest.raises(DataError, match=r"chats.jsonl @0: an image is 60 x 50, and was 50 x 60"):
        list(dataset(data=[path, shutil.copy(path, folder / "later.jsonl")]))


def test_each_link_to_a_data_file_has_the_images_beside_it(tiny, dataset, folder):
    """As two revisions have in the hub's cache."""
    path = save_lines(folder / "blob", [asking(text("What?"), image="a.png")])
    for revision, content in (("first", ONE), ("second", TWO)):
        (folder / revision).mkdir()
        (folder / revision / "a.png").write_bytes(content)
        (link := folder / revision / "chats.jsonl").symlink_to(path)
        assert_holds(*dataset(data=link), tiny("qwen2_5_vl"), [[content]])


@pytest.mark.parametrize(
    "record",
    [asking(text("What?"), image="a.png"), asking({"type": "image_url", "image_url": {"url": "a.png"}})],
)
def test_without_the_keyword_an_image_is_refused_and_the_keyword_is_named(record, dataset, folder):
    with pytest.raises(DataError, match="processor=True"):
        list(
            dataset(
                data=save_lines(folder / "chats.jsonl", [record]),
                processor=False,
                task={"sft": {"chat_template": "{{ messages }}", "train_on": "all"}},
            )
        )


def test_one_question_about_many_images_is_split_by_image(dataset, folder):
    data = [{"messages": chat(0, 1), "images": [picture(seed, (16, 16))]} for seed in range(24)]
    path = save_parquet(folder / "chats.parquet", data)
    sides = [
        {
            origin.record
            for batch in dataset(data=path, split=split, validation_share=0.5, batch_size=24)
            for origin in batch.info.origins
        }
        for split in ("train", "validation")
    ]
    assert all(sides) and sorted([*sides[0], *sides[1]]) == list(range(24))
