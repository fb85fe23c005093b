"""Prepares images in the same way as a model's own processor.

To add a family of models, write one file and add one line to this table.
"""

from batchwell_server.core.images import Processor
from batchwell_server.processors.family import Family
from batchwell_server.processors.gemma3 import Gemma3
from batchwell_server.processors.idefics3 import Idefics3
from batchwell_server.processors.llava import Llava
from batchwell_server.processors.qwen_vl import QwenVl

# By the `processor_class` in a model's files.
FAMILIES: dict[str, type[Family]] = {
    "Idefics3Processor": Idefics3,
    "SmolVLMProcessor": Idefics3,
    "Qwen2_5_VLProcessor": QwenVl,
    "Qwen3VLProcessor": QwenVl,
    "LlavaProcessor": Llava,
    "Gemma3Processor": Gemma3,
}


def family_of(processor: Processor) -> Family:
    return FAMILIES[processor.name](processor)
