import pytest
import torch
import transformers

from batchwell import Batch, BatchDataset, SpecError, check_isolation
from tests.support.data import write_jsonl
from tests.support.tiny_models import QUESTIONS, SIZES
from tests.support.training import VOCAB_SIZE


@pytest.fixture
def batch(examples_server, tiny, tmp_path):
    data = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in QUESTIONS])

    def batch(**changes):
        spec = {"task": "causal", "layout": "pack", "max_length": 96, "batch_size": 2} | changes
        return next(iter(BatchDataset(examples_server.address, data=data, tokenizer=tiny.folder, **spec)))

    return batch


def build(kind, auto=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(kind, vocab_size=VOCAB_SIZE, **settings))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_llama_passes_and_stays_as_it_was(attention, dtype, batch):
    model = build("llama", **SIZES, attention_dropout=0.5, attn_implementation=attention).to(dtype)
    model.model.norm.eval()
    packed = batch()
    ids = packed["input_ids"].clone()
    for one in (packed, batch(layout="concat"), batch(dense_mask=dtype)):
        check_isolation(model, one)
    assert model.training and not model.model.norm.training
    assert "labels" in packed and torch.equal(packed["input_ids"], ids)


def test_an_encoder_passes(batch):
    check_isolation(build("bert", transformers.AutoModelForMaskedLM, **SIZES), batch(task="mlm"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bloom_leaks(dtype, batch):
    model = build("bloom", hidden_size=16, n_layer=1, n_head=2, initializer_range=0.2).to(dtype)
    with pytest.raises(SpecError, match=r"BloomForCausalLM lets packed examples see each other.*bucket"):
        check_isolation(model, batch())


def test_mpt_leaks_until_it_gets_the_dense_mask(batch):
    model = build("mpt", d_model=16, n_layers=1, n_heads=2)
    with pytest.raises(SpecError, match=r"see each other.*dense_mask"):
        check_isolation(model, batch())
    check_isolation(model, batch(dense_mask="float32"))


def test_a_llama_leaks_under_a_mask_of_ones_or_without_isolation(batch):
    packed = batch()
    packed["attention_mask"] = torch.ones_like(packed["input_ids"])
    for one in (packed, batch(layout="concat", isolate=False)):
        with pytest.raises(SpecError, match="see each other"):
            check_isolation(build("llama", **SIZES), one)


def test_a_model_that_numbers_a_row_straight_through_is_reported(batch):
    model = build("gpt2", n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1)
    model.transformer.wpe.register_forward_pre_hook(lambda _, given: torch.arange(given[0].shape[-1]))
    with pytest.raises(SpecError, match="may ignore position_ids"):
        check_isolation(model, batch())


def test_a_batch_that_can_show_nothing_is_refused(batch):
    model = build("llama", **SIZES)
    with pytest.raises(SpecError, match="No row of this batch holds two examples"):
        check_isolation(model, batch(layout="pad"))
    with pytest.raises(SpecError, match="no info"):
        check_isolation(model, Batch(batch()))
