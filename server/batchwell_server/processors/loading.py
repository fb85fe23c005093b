"""Loads a model's processor beside its tokenizer, and describes it to the other processes.

`AutoProcessor` would also load a video processor, which needs torchvision. So the settings are read from
their files, and only the image processor is made.
"""

import json
import pickle
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.errors import BatchwellError, SpecError
from batchwell_server.core.digests import digest
from batchwell_server.core.images import Processor
from batchwell_server.core.spec import check_choice
from batchwell_server.processors import FAMILIES, family_of
from batchwell_server.processors.pixels import as_bytes, open_image_processor, plan_image, process
from batchwell_server.tokenizer.bundle import Locator
from batchwell_server.tokenizer.hub import hub_error, pin_commit
from batchwell_server.tokenizer.loading import load_candidates
from batchwell_server.tokenizer.vocabulary import Vocabulary

# The width and height of the random image that every processor is tested on.
_TRIAL_SIZE = (97, 31)


def load_with_processor(locator: Locator, options: str) -> tuple[Vocabulary, bytes]:
    """Like `load_pickled`, but also load the model's processor. `options` is `Spec.processor`."""
    candidates = load_candidates(locator)
    vocabulary = candidates.reference.vocabulary
    try:
        read = _reader(locator)
        processor, template = _describe(read, vocabulary, json.loads(options)), _chat_template(read)
    except BatchwellError:
        raise
    except Exception as error:
        if locator.folder is None and (explained := hub_error(locator.name, error)):
            raise explained from error
        raise SpecError(
            f'The processor of "{locator.name}" can\'t be used ({type(error).__name__}: {str(error)[:300]}). '
            "Check its files, and the options in processor."
        ) from error
    vocabulary = replace(
        vocabulary,
        processor=processor,
        content_digest=digest(vocabulary.content_digest, processor.content_digest),
        chat_templates={"default": template} if template else vocabulary.chat_templates,
    )
    candidates = replace(
        candidates,
        bundles=[replace(bundle, vocabulary=vocabulary) for bundle in candidates.bundles],
        reference=replace(candidates.reference, vocabulary=vocabulary),
    )
    return vocabulary, pickle.dumps(candidates, pickle.HIGHEST_PROTOCOL)


def _reader(locator: Locator) -> Callable[[str], str]:
    """Return a function that reads one of the model's files as text, or returns "" if it doesn't exist."""
    from huggingface_hub import errors, hf_hub_download

    if folder := locator.folder:
        return lambda name: (folder / name).read_text("utf-8") if (folder / name).is_file() else ""
    location = pin_commit(locator.name)
    repository, options = location.path, location.options

    def read(name: str) -> str:
        try:
            return Path(hf_hub_download(repository, name, **options)).read_text("utf-8")
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and not options.get("local_files_only"):
                raise  # The hub didn't answer, so the file may well be there.
            return ""

    return read


def _chat_template(read: Callable[[str], str]) -> str:
    if older := read("chat_template.json"):
        return str(json.loads(older)["chat_template"])
    return read("chat_template.jinja") or json.loads(read("processor_config.json") or "{}").get(
        "chat_template", ""
    )


def _describe(read: Callable[[str], str], vocabulary: Vocabulary, options: dict[str, Any]) -> Processor:
    settings, of_tokenizer = (
        json.loads(read(f"{kind}_config.json") or "{}") for kind in ("processor", "tokenizer")
    )
    images = settings.get("image_processor") or json.loads(read("preprocessor_config.json") or "{}")
    if not images:
        raise SpecError(
            f'"{vocabulary.name}" has no image processor. With processor, pass a vision-language model as '
            "the tokenizer, or a folder that processor.save_pretrained() wrote."
        )
    name = next(filter(None, (one.get("processor_class") for one in (settings, images, of_tokenizer))), "")
    image_class = str(images.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil")
    if name not in FAMILIES or image_class not in FAMILIES[name].image_classes:
        raise SpecError(
            f'"{vocabulary.name}" has the processor {name or "of no name"} with {image_class}, which is not '
            f"supported. These are: {', '.join(FAMILIES)}."
        )
    for option in options:
        check_choice(f"option of {name}", option, FAMILIES[name].options)
    if "size" in options:  # Qwen's older min_pixels and max_pixels would override it.
        images = {key: value for key, value in images.items() if key not in ("min_pixels", "max_pixels")}
    image_processor = open_image_processor(image_class, images | options)
    own = {key: value for key, value in settings.items() if isinstance(value, str | int)}
    processor = Processor(
        name=name,
        image_class=image_class,
        image_settings=json.loads(image_processor.to_json_string()),
        settings=own | dict(vocabulary.special_tokens),
        table=_table(image_processor).tobytes(),
    )
    behaviour = _try(processor, image_processor, vocabulary)
    libraries = [version(library) for library in ("transformers", "pillow", "numpy")]
    return replace(processor, content_digest=digest(processor, libraries), behaviour_digest=behaviour)


def _table(image_processor: Any) -> Any:
    """Compute the pixel value for each byte of each channel, with the processor's own arithmetic."""
    values = np.tile(np.arange(256, dtype=np.uint8).reshape(16, 16), (3, 1, 1))
    if image_processor.do_rescale:
        values = image_processor.rescale(values, image_processor.rescale_factor)
    if image_processor.do_normalize:
        values = image_processor.normalize(values, image_processor.image_mean, image_processor.image_std)
    return values.astype("<f4").reshape(3, 256)


def _try(processor: Processor, image_processor: Any, vocabulary: Vocabulary) -> str:
    """Test the processor on a random image, and return a digest of its behaviour.

    Raises a ValueError if the plan and the lookup table don't reproduce the processor's own values.
    """
    from PIL import Image

    family = family_of(processor)
    for token in {family.marker, family.placeholder} - vocabulary.added_ids.keys():
        raise ValueError(f"the tokenizer has no token {token}")
    plan, (width, height) = plan_image(family, *_TRIAL_SIZE), _TRIAL_SIZE
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    size = family.unit_bytes // 3
    expected = np.stack(process(image_processor, family, noise)).reshape(-1, 3, family.frames, size)
    raw = np.frombuffer(as_bytes(image_processor, family, noise, plan), np.uint8).reshape(-1, 3, 1, size)
    table, channels = np.frombuffer(processor.table, "<f4").reshape(3, 256), np.arange(3)[:, None, None]
    if not len(raw) == len(expected) == plan.units or (table[channels, raw] != expected).any():
        raise ValueError("with these settings, its pixel values don't follow from an image's size and bytes")
    plans = [family.plan(side, side // 2) for side in (64, 1000, 8000)]
    return digest(processor.table, family.unit_shape, plans, processor.image_settings.get("resample"))
