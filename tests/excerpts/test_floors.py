import json
import subprocess
import sys

import pytest

from tests.support import SHARED, needs_shared


@needs_shared
@pytest.mark.parametrize(
    ("name", "options", "saving", "evidence"),
    [
        ("squad/trace", "--excerpt=0.3", 0.548, 0.871),
        ("squad/trace", "--excerpt=0.3 --bridge=1", 0.65, 0.876),
        ("squad/trace-top10", "--excerpt=0.3 --bridge=1", 0.742, 0.928),
        ("squad/trace-top10", "--keep=5", 0.343, 0.879),
        ("doc2dial/trace", "--excerpt=0.3", 0.515, 0.638),
        ("doc2dial/trace", "--excerpt=0.3 --bridge=1", 0.611, 0.675),
        ("hotpotqa/trace", "--excerpt=0.3", 0.386, 0.54),
        ("hotpotqa/trace", "--excerpt=0.5", 0.275, 0.56),
        ("hotpotqa-hops/trace", "--excerpt=0.3", 0.39, 0.82),
        ("squad/trace", "--excerpt=auto", 0.625, 0.877),
        ("clapnq/trace", "--excerpt=auto", 0.59, 0.963),
        ("musique/trace", "--excerpt=auto", 0.28, 0.99),
        ("hotpotqa-hops/trace", "--excerpt=auto", 0.18, 0.99),
    ],
)
def test_saving_and_evidence_by_the_independent_scorer(cli, name, options, saving, evidence):
    trace = SHARED / "data" / f"{name}.jsonl"
    corpus = trace.with_name("corpus.jsonl")
    plan = cli("plan", trace, "--corpus", corpus, *options.split()).out
    scorer = [sys.executable, SHARED / "tools" / "evidence.py", trace, corpus]
    top = ["--top=5"] if "--keep" in options else []
    scored = json.loads(subprocess.check_output([*scorer, *top], input=plan, text=True))
    assert scored["saving"] >= saving
    assert scored["evidence"] >= evidence
