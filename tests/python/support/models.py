"""Small models, in sizes that no rank count divides evenly."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY = 53


class Layer(nn.Module):
    def __init__(self, width=22):
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.mlp_norm = nn.RMSNorm(width)
        self.up = nn.Linear(width, 37)
        self.down = nn.Linear(37, width)

    def forward(self, x, memory=None):
        normed = self.attention_norm(x)
        source = normed if memory is None else memory
        x = x + F.scaled_dot_product_attention(self.query(normed), self.key(source), self.value(source))
        return x + self.down(F.silu(self.up(self.mlp_norm(x))))


class LanguageModel(nn.Module):
    def __init__(self, layers=3, width=22, tied=False, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Layer(width) for _ in range(layers))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.run_blocks(self.embed(tokens)))

    def run_blocks(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def token_batches(count=12, rows=2, length=9):
    """A few tokens are very frequent, as in text."""
    uniform = torch.rand(count, rows, length + 1, generator=torch.Generator().manual_seed(7), device="cpu")
    return list((uniform**4 * VOCABULARY).long().to(torch.get_default_device()))


def next_token_loss(model, tokens):
    logits = model(tokens[:, :-1])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum")


class Perceptron(nn.Module):
    def __init__(self, layers=3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(layers))

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return x

    @staticmethod
    def run(block, x):
        return block(x)


def feature_batches(count):
    values = torch.randn(count, 4, 6, generator=torch.Generator().manual_seed(7), device="cpu")
    return list(values.to(torch.get_default_device()))


def square_loss(model, x):
    output = model(x)
    return output.to(torch.promote_types(output.dtype, torch.float32)).square().sum()
