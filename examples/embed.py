"""Ranks sentences by their similarity to a query, with a published BERT model.

    python examples/embed.py "How do I bake bread?" "Knead the dough." "The train is late."

It needs the `models` extra. `--model` is a name on the Hugging Face hub, or a folder that holds config.json,
tokenizer.json and model.safetensors.
"""

import json
import math
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from running import ExampleParser, extra, fail, phase

from treadle import nn
from treadle.nn import functional as F

with extra("models"):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ("config.json", "tokenizer.json", "model.safetensors")
MOST_TOKENS = 256
BATCH = 32
TRUNCATION = {"strategy": "LongestFirst", "direction": "Right", "stride": 0}
PADDING = {
    "strategy": "BatchLongest",
    "direction": "Right",
    "pad_to_multiple_of": 16,
    "pad_id": 0,
    "pad_type_id": 0,
    "pad_token": "[PAD]",
}

QUERY = "How can I make my Python loops faster?"
SENTENCES = [
    "The bakery opens at six on weekdays.",
    "Compiling numerical code for the GPU speeds it up.",
    "A python can swallow prey wider than its head.",
    "Profile the program before you optimise it.",
    "The orchestra rehearsed the slow movement twice.",
]


class Group(nn.Module):
    """Gives its members the names that they have in the published file."""

    def __init__(self, /, **members):
        vars(self).update(members)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class Residual(nn.Module):
    def __init__(self, config, width):
        self.dense = nn.Linear(width, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, x, skipped):
        return self.LayerNorm(self.dense(x) + skipped)


class Attention(nn.Module):
    def __init__(self, config):
        self.heads = config.num_attention_heads
        self.query, self.key, self.value = (
            nn.Linear(config.hidden_size, config.hidden_size) for _ in range(3)
        )

    def forward(self, x, is_token):
        query, key, value = (
            layer(x).reshape(*x.shape[:2], self.heads, -1).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        scores = query @ key.transpose(2, 3) / math.sqrt(query.shape[-1])
        weights = scores.where(is_token[:, None, None], -math.inf).softmax(-1)
        return (weights @ value).transpose(1, 2).reshape(x.shape)


class Layer(nn.Module):
    def __init__(self, config):
        self.attention = Group(self=Attention(config), output=Residual(config, config.hidden_size))
        self.intermediate = Group(dense=nn.Linear(config.hidden_size, config.intermediate_size))
        self.output = Residual(config, config.intermediate_size)

    def forward(self, x, is_token):
        x = self.attention.output(self.attention.self(x, is_token), x)
        return self.output(F.gelu(self.intermediate.dense(x)), x)


class Bert(nn.Module):
    def __init__(self, config):
        width = config.hidden_size
        self.embeddings = Group(
            word_embeddings=nn.Embedding(config.vocab_size, width),
            position_embeddings=nn.Embedding(config.max_position_embeddings, width),
            token_type_embeddings=nn.Embedding(config.type_vocab_size, width),
            LayerNorm=nn.LayerNorm(width, config.layer_norm_eps),
        )
        self.encoder = Group(layer=nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers)))

    def forward(self, tokens, is_token):
        """For each sentence, the mean over its tokens, scaled to length 1."""
        tables = self.embeddings
        x = tables.word_embeddings(tokens) + tables.token_type_embeddings.weight[0]
        x = tables.LayerNorm(x + tables.position_embeddings.weight[: tokens.shape[1]])
        for layer in self.encoder.layer:
            x = layer(x, is_token)
        total = x.where(is_token[..., None], 0).sum(1)
        return total / total.square().sum(1, keepdim=True).sqrt()


def fetch(model):
    """The folder that has the model's files."""
    if Path(model).is_dir():
        if missing := [name for name in FILES if not Path(model, name).is_file()]:
            raise FileNotFoundError(f"the folder lacks {', '.join(missing)}")
        return Path(model)
    if Path(model).is_absolute() or model.startswith("."):
        raise FileNotFoundError("there is no such folder")
    paths = [Path(hf_hub_download(model, name)) for name in FILES]
    return paths[0].parent


def tokenizer_in(folder, most_tokens):
    """It pads to few lengths, since some kernels are compiled for each.

    The settings go into its description, which tokenizers reads alike before and after its release 1.0.
    """
    described = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    described["truncation"] = TRUNCATION | {"max_length": most_tokens}
    described["padding"] = PADDING
    tokenizer = Tokenizer.from_str(json.dumps(described))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class Embedder:
    def __init__(self, folder, device):
        config = SimpleNamespace(**json.loads((folder / "config.json").read_text(encoding="utf-8")))
        if (getattr(config, "model_type", None), getattr(config, "hidden_act", None)) != ("bert", "gelu"):
            raise ValueError("it is not a BERT model with GELU activations")
        self.tokenizer = tokenizer_in(folder, min(MOST_TOKENS, config.max_position_embeddings))
        self.device, self.model = device, Bert(config).to(device)
        # The file also has a pooler, which sentence embeddings do not use.
        state, wanted = nn.load(folder / "model.safetensors"), self.model.state_dict()
        self.model.load_state_dict({name: each for name, each in state.items() if name in wanted})

    @nn.no_grad()
    def __call__(self, sentences):
        found = []
        for start in range(0, len(sentences), BATCH):
            encoded = self.tokenizer.encode_batch(sentences[start : start + BATCH])
            tokens = self.device.tensor([each.ids for each in encoded])
            is_token = self.device.tensor([each.attention_mask for each in encoded], dtype=bool)
            found.append(self.model(tokens, is_token).data())
        return np.concatenate(found)


def main():
    parser = ExampleParser(__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_tier()
    options = parser.options()
    try:
        folder = fetch(options.model)
        with phase("Loading the model"):
            embed = Embedder(folder, nn.Device(options.tier))
    except (OSError, ValueError) as error:
        fail(f"Cannot load {options.model}: {error}")
    with phase("Compiling and embedding", explain=options.explain):
        query, *others = embed([options.query, *options.sentences])
    print(f"Closest to {options.query!r}, by cosine similarity:")
    for score, sentence in sorted(zip(np.dot(others, query), options.sentences, strict=True), reverse=True):
        print(f"{score:7.3f}  {sentence}")


if __name__ == "__main__":
    main()
