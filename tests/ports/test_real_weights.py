"""SmolLM2 and Pythia, saved again by transformers 5, at 3,000 tokens. Needs torch.

`pytest -m sweep -s tests/ports/test_real_weights.py` prints the perplexities.
"""

import json
import math
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

pytestmark = pytest.mark.sweep

ROPEGEN = [sys.executable, "-m", "ropegen"]
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"]
PERPLEXITY = """\
import json, math, sys
import mlx.core as mx, mlx.nn as nn
from mlx_lm import load
from mlx_lm.models.cache import make_prompt_cache
if sys.argv[2:]:
    import ropegen
    ropegen.enable()
tokens = mx.array(json.load(open("tokens.json")))
model = load(sys.argv[1])[0]
cache, loss = make_prompt_cache(model), 0
for start in range(0, len(tokens) - 1, 250):
    part = tokens[start : start + 251]
    logits = model(part[None, :-1], cache=cache)[0]
    loss += nn.losses.cross_entropy(logits, part[1:]).sum().item()
print(math.exp(loss / (len(tokens) - 1)))
"""


@pytest.mark.parametrize("name", MODELS)
def test_every_cure_gives_transformers_perplexity(name, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.chdir(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    tokens = tokenizer.encode(" ".join(topics["compound"].split()))[:3000]
    with torch.no_grad():
        ids = torch.tensor([tokens])
        # In float32, rounding alone moves transformers' figure for Pythia by 0.2%.
        expected = math.exp(model.double()(ids, labels=ids).loss)
    (tmp_path / "tokens.json").write_text(json.dumps(tokens))
    (tmp_path / "score.py").write_text(PERPLEXITY)

    def score(*command):
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return float(done.stdout or "inf")

    subprocess.run([*ROPEGEN, "audit", "model", "--fix", "fixed"], check=True)
    stock = score(sys.executable, "score.py", "model")
    cured = {
        "run": score(*ROPEGEN, "run", "score.py", "model"),
        "enable": score(sys.executable, "score.py", "model", "enable"),
        "--fix": score(sys.executable, "score.py", "fixed"),
    }
    shutil.rmtree(tmp_path)
    print(f"\n{name}: transformers {expected}, stock {stock}, {cured}")
    assert len(tokens) == 3000 and stock > 1.5 * expected
    assert cured == pytest.approx(dict.fromkeys(cured, expected), rel=1e-3)
