"""Pictures, chats about them, and a tiny random model with its processor for each family."""

import io
import json
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch
import transformers
from PIL import Image, ImageOps

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = ("idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "llava", "gemma3")
TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def in_make_test(*names):
    """All families as parameters, of which only these are not marked slow."""
    return [one if one in names else pytest.param(one, marks=pytest.mark.slow) for one in FAMILIES]


def picture(seed, size=None, format="PNG", mode="RGB", **options):
    """The bytes of a file of noise."""
    random = np.random.default_rng(seed)
    width, height = size or random.integers(12, 110, 2).tolist()
    image = Image.fromarray(random.integers(0, 256, (height, width, 4), np.uint8))
    (image if mode in ("RGBA", "LA") else image.convert("RGB")).convert(mode).save(
        file := io.BytesIO(), format, **options
    )
    return file.getvalue()


def opened(data):
    """As `datasets` decodes an image."""
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data)))


def text(words):
    return {"type": "text", "text": words}


def chat(number, images):
    """Its images stand before the first question, between its words, and in a second question."""
    parts = [{"type": "image"}] * (images > 0) + [text(f"What is in number {number}?")]
    parts += [{"type": "image"}, text("And this?")] * (images > 1)
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": [text(f"Reply {number}" + " again" * (number % 4) + ".")]},
    ]
    return messages + [
        {"role": "user", "content": [text("Now"), {"type": "image"}]},
        {"role": "assistant", "content": [text(f"Second {number}.")]},
    ] * (images > 2)


def records(counts):
    """One for each of these numbers of images."""
    return [
        {"messages": chat(number, count), "images": [picture(10 * number + at) for at in range(count)]}
        for number, count in enumerate(counts)
    ]


def save_parquet(path, records, **options):
    """With the images as `datasets` stores them."""
    rows = [one | {"images": [{"bytes": data, "path": "x.png"} for data in one["images"]]} for one in records]
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def reference(processor, conversations, images, **options):
    """What the processor makes of them, as one batch."""
    filled = []
    for messages, files in zip(conversations, images, strict=True):
        waiting = map(opened, files)
        filled.append(
            [
                one
                | {
                    "content": [
                        p | {"image": next(waiting)} if p["type"] == "image" else p for p in one["content"]
                    ]
                }
                for one in messages
            ]
        )
    # Left to itself, it would convert the images before the image processor gets them.
    texts = processor.apply_chat_template(filled, tokenize=False, **options)
    lists = [
        [part["image"] for one in messages for part in one["content"] if "image" in part]
        for messages in filled
    ]
    if isinstance(processor, transformers.LlavaProcessor) or "Qwen" in type(processor).__name__:
        lists = [image for images in lists for image in images]
    bos = processor.tokenizer.bos_token
    return processor(
        text=texts,
        images=lists if any(images) else None,
        add_special_tokens=not (bos and texts[0].startswith(bos)),
        padding=True,
        padding_side="left" if options.get("add_generation_prompt") else "right",
        return_tensors="pt",
    )


def _tokenizer(special, adds_bos=False, **roles):
    """It has a token for two line breaks, so the text around an image can merge with the image's own."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ")]
    vocabulary = {token: index for index, token in enumerate([*alphabet, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<s>", *special])
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token=special[0], **roles
    )


def _without_video(kind, **parts):
    """A video processor needs torchvision."""

    class Processor(kind):
        def check_argument_for_proper_class(self, name, argument):
            pass

    Processor.__name__ = kind.__name__
    with patch("transformers.models.smolvlm.processing_smolvlm.num2words", True):
        processor = Processor(video_processor=None, **parts)
    # SmolVLM's own only adds the settings for videos.
    processor.apply_chat_template = partial(transformers.ProcessorMixin.apply_chat_template, processor)
    return processor


def _template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def _processor(name):
    if name in ("idefics3", "smolvlm"):
        tags = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
        special = [
            "<end_of_utterance>",
            "<image>",
            "<fake_token_around_image>",
            "<global-img>",
            "<|im_start|>",
        ]
        images = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        parts = {
            "tokenizer": _tokenizer(special + tags),
            "image_seq_len": 4,
            "chat_template": _template(name),
        }
        if name == "idefics3":
            return transformers.Idefics3Processor(transformers.Idefics3ImageProcessorPil(**images), **parts)
        images = transformers.SmolVLMImageProcessorPil(**images)
        return _without_video(transformers.SmolVLMProcessor, image_processor=images, **parts)
    if name.startswith("qwen"):
        special = ["<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
        return _without_video(
            transformers.Qwen3VLProcessor if name == "qwen3_vl" else transformers.Qwen2_5_VLProcessor,
            image_processor=transformers.Qwen2VLImageProcessorPil(
                patch_size=16 if name == "qwen3_vl" else 14, min_pixels=2000, max_pixels=9000
            ),
            tokenizer=_tokenizer([*special, "<|video_pad|>"]),
            chat_template=_template(name),
        )
    if name == "llava":
        return transformers.LlavaProcessor(
            transformers.CLIPImageProcessorPil(
                size={"shortest_edge": 35}, crop_size={"height": 35, "width": 35}
            ),
            _tokenizer(["</s>", "<image>"], adds_bos=True),
            patch_size=7,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=_template("llava_next"),
        )
    roles = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    return transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
        _tokenizer(["<end_of_turn>", "<start_of_turn>", *roles.values()], True, extra_special_tokens=roles),
        image_seq_length=4,
        chat_template=_template(name),
    )


def _config(name, tokenizer):
    id_of = tokenizer.convert_tokens_to_ids
    words = _SIZES | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "initializer_range": 0.2}
    words |= {"pad_token_id": tokenizer.pad_token_id, "bos_token_id": None, "eos_token_id": None}
    if name.startswith("qwen"):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        vision = {
            "depth": 2,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 32,
        }
        vision |= {"deepstack_visual_indexes": [0]} if name == "qwen3_vl" else {"fullatt_block_indexes": [1]}
        return transformers.AutoConfig.for_model(
            name,
            text_config=words | {"rope_parameters": rope, "head_dim": 16},
            vision_config=vision,
            image_token_id=id_of("<|image_pad|>"),
            video_token_id=id_of("<|video_pad|>"),
            vision_start_token_id=id_of("<|vision_start|>"),
        )
    vision = _SIZES | {"image_size": 32, "patch_size": 8}
    if name == "gemma3":
        layers = {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 32,
            "head_dim": 16,
        }
        return transformers.Gemma3Config(
            text_config=words | layers,
            vision_config=vision,
            mm_tokens_per_image=4,
            image_token_index=tokenizer.image_token_id,
        )
    words["model_type"] = "llama"
    if name == "llava":
        vision |= {"model_type": "clip_vision_model", "image_size": 35, "patch_size": 7}
        return transformers.LlavaConfig(
            text_config=words, vision_config=vision, image_token_index=id_of("<image>")
        )
    ids = {"image_token_id": id_of("<image>"), "pad_token_id": tokenizer.pad_token_id}
    return transformers.AutoConfig.for_model(
        name, text_config=words, vision_config=vision, scale_factor=2, **ids
    )


@dataclass
class TinyVlm:
    name: str
    folder: Path

    def __post_init__(self):
        self.processor = processor = _processor(self.name)
        if hasattr(processor, "video_processor"):  # As these models were published: a file for each part.
            processor.tokenizer.save_pretrained(self.folder)
            processor.image_processor.save_pretrained(self.folder)
            settings = {"processor_class": type(processor).__name__, "image_seq_len": 4}
            (self.folder / "processor_config.json").write_text(json.dumps(settings))
            (self.folder / "chat_template.json").write_text(
                json.dumps({"chat_template": processor.chat_template})
            )
        else:
            processor.save_pretrained(self.folder)

    @cached_property
    def model(self):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(
            _config(self.name, self.processor.tokenizer)
        )
        for name, weights in model.named_parameters():
            if "mm_input_projection" in name:  # Gemma3 starts it at zero, so no image would count.
                torch.nn.init.normal_(weights, std=0.2)
        return model.eval()
