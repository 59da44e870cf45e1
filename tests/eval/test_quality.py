import json

import pytest
import torch

from eval import quality
from eval.reader import Reader

pytestmark = pytest.mark.slow
MODEL = "google/flan-t5-small"
CITIES = {"France": "Paris", "Italy": "Rome", "Peru": "Lima", "Cuba": "Havana", "Iran": "Tehran"}
TEXTS = {
    k: f"It has many farms. The capital of {k} is {v}. Few go there." for k, v in CITIES.items()
}


def test_the_reader_encodes_as_transformers_does():
    reader = Reader(MODEL)
    ids = reader.tokenizer.encode(" ".join([*TEXTS.values()] * 2), return_tensors="pt")
    with torch.inference_mode():
        assert torch.allclose(reader._encode(ids), reader.network.encoder(ids)[0][0], atol=1e-3)


def test_a_real_model_answers_in_every_arm(tmp_path, capsys):
    trace, corpus = tmp_path / "trace.json", tmp_path / "corpus.json"
    asked = {"query": "What is the capital of Iran?", "answer": "Tehran", "chunks": [*TEXTS]}
    trace.write_text(json.dumps([asked]))
    corpus.write_text(json.dumps([{"id": name, "text": text} for name, text in TEXTS.items()]))
    quality.main([str(trace), str(corpus), f"--model={MODEL}"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    assert rows[5][0::3] == ["| retrieval order", "100.0"]
    assert rows[10][0::3] == ["| `excerpt=0.3`", "+0.0 (-92.4 to +92.4)"]
    assert rows[10][2] == "1"  # its prompt did change
