import itertools

import pytest

from tests.support.data import BERT, GPT2, T5, reference, shared
from tests.support.tokenizers import CHINESE_BERT, ROBERTA, load


def marked(name, texts):
    return load(name).mark_words(load(name).encode(texts))


def words_of(name, text):
    tokens = marked(name, [text])
    numbered = zip(itertools.accumulate(tokens.tolist("word_start")[0]), tokens.tolist()[0], strict=True)
    groups = itertools.groupby(numbered, key=lambda pair: pair[0])
    return [reference(name).decode([token for _, token in group]).strip() for _, group in groups]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        (BERT, "unbelievably, snowboarding", ["unbelievably", ",", "snowboarding"]),
        (ROBERTA, "Unbelievably, naïve 🙂🙂</s>x", ["Unbelievably,", "naïve", "🙂🙂", "</s>", "x"]),
        (GPT2, "今天 鲸鱼abc def", ["今", "天", "鲸", "鱼", "abc", "def"]),
        (T5, "a whale snowboards", ["a", "whale", "snowboards"]),
        (CHINESE_BERT, "今天很好。snowboarding", ["今", "天", "很", "好", "。", "snowboarding"]),
    ],
)
def test_white_space_and_chinese_characters_divide_words(name, text, words):
    assert words_of(name, text) == words


@pytest.mark.parametrize("name", [BERT, ROBERTA, T5])
def test_no_word_of_the_pre_tokenizer_is_split_in_real_text(name):
    lines = shared("data/as-published/moby_dick.txt").read_text(encoding="utf-8").splitlines()
    texts = [" ".join(line.split()) for line in lines[1000:2000] if line.strip()]
    theirs = reference(name)(texts, add_special_tokens=False)
    for index, starts in enumerate(marked(name, texts).tolist("word_start")):
        words = theirs.word_ids(index)
        begun = [word != before for word, before in zip(words, [None, *words], strict=False)]
        assert all(begins for begins, ours in zip(begun, starts, strict=True) if ours)
        assert sum(starts) == (sum(begun) if name == BERT else len(texts[index].split()))
