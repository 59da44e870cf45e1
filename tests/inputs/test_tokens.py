import inspect
import textwrap

import pytest
from tokenizers import Tokenizer

from weaver import Weaver
from weaver.engines import DEFAULT_MODEL
from weaver.inputs.tokens import counter, estimate

SAMPLES = {
    "English": "The council met on Tuesday and agreed to widen the road by the river in May.",
    "Korean": "서울은 한강을 따라 자리 잡고 있다. 오늘은 비가 내리고 내일은 맑을 것으로 예상된다.",
    "Chinese": "北京是一座历史悠久的城市。今天下午有雨。地铁从清晨运营到深夜。",
    "Russian": "Москва является крупнейшим городом страны. Сегодня идёт дождь.",
    "Python": inspect.getsource(textwrap.TextWrapper._wrap_chunks),
    "JavaScript": "function f(a,b){for(let i=0;i<a.length;i++){if(a[i]>b[i]){return {x:i};}}}",
}


@pytest.mark.parametrize("text", SAMPLES.values(), ids=SAMPLES)
def test_the_estimate_is_near_an_english_or_a_multilingual_tokenizer(text, tokenizer):
    multilingual = Tokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    counts = len(tokenizer.encode(text)), len(multilingual.encode(text).ids)
    assert 0.65 * min(counts) <= estimate(text) <= 1.25 * max(counts)


def test_a_tokenizer_is_a_name_a_path_or_a_function(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    text = SAMPLES["Python"]
    forms = (
        DEFAULT_MODEL,
        str(tmp_path),
        str(tmp_path / "tokenizer.json"),
        tokenizer,
        tokenizer.encode,
    )
    assert {counter(form)(text) for form in forms} == {len(tokenizer.encode(text))}


def test_a_tokenizer_that_does_not_load_is_a_bad_setting(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match="cannot load the tokenizer"):
        Weaver(tokenizer=tmp_path)
