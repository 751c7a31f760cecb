import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_replayed_decoding_gives_eagers_tokens(capsys):
    pytest.importorskip("transformers")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/llama_decode_graph.py"))["main"]()
    eager, replayed = (
        line.partition(":")[2].strip() for line in capsys.readouterr().out.splitlines()
    )
    assert eager == replayed
    assert len(set(eager.split())) > 10
