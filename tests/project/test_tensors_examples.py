"""The examples that train and run models."""

import re

import numpy as np
import pytest
from PIL import Image

from tests.processes import ROOT, run_python
from treadle import nn


def test_the_digits_example_learns(tmp_path):
    printed = run_python(ROOT / "examples" / "digits.py", "--epochs", 5, "--save", "w", cwd=tmp_path).stdout
    assert float(re.search(r"held-out digits: ([\d.]+)%", printed)[1]) >= 97
    assert nn.load(tmp_path / "w")["0.weight"].shape == (16, 1, 3, 3)
    with Image.open(tmp_path / "treadle-digits.png") as plot:
        assert np.asarray(plot).std() > 0


def test_the_embeddings_of_a_published_model_are_pytorchs():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    import embed

    try:
        folder = embed.fetch(embed.MODEL)
    except OSError as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
    sentences = [embed.QUERY, *embed.SENTENCES, "", "Größe " * 12]
    batch = transformers.AutoTokenizer.from_pretrained(embed.MODEL)(
        sentences, padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(folder)(**batch).last_hidden_state
    expected = torch.nn.functional.normalize((states * batch["attention_mask"][..., None]).sum(1))
    error = np.abs(embed.Embedder(folder, nn.Device())(sentences) - expected.numpy()).max()
    print(f"the largest difference is {error:.1e}")
    assert error < 1e-4
