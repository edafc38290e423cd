"""A small decoder language model over bytes, in plain PyTorch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def feed_forward(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 3 * width, bias=False), nn.GELU(), nn.Linear(3 * width, width, bias=False))


class Block(nn.Module):
    def __init__(self, width: int, dropout: float, attention: Attention, mlp: nn.Module) -> None:
        super().__init__()
        self.attention = attention
        self.attention_norm = nn.RMSNorm(width)
        self.project_in = nn.Linear(width, 3 * width, bias=False)
        self.project_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width)
        self.mlp = mlp
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.project_in(self.attention_norm(x)).chunk(3, dim=-1)
        heads = [part.unflatten(-1, (-1, 16)).transpose(1, 2) for part in parts]
        x = x + self.dropout(self.project_out(self.attention(*heads).transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Decoder(nn.Module):
    def __init__(
        self,
        width: int,
        layers: int,
        context: int,
        dropout: float = 0.0,
        vocabulary: int = 256,
        attention: Attention = causal_attention,
        make_mlp: Callable[[int], nn.Module] = feed_forward,
    ) -> None:
        super().__init__()
        self.context = context
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(context, width) / 2)
        self.blocks = nn.ModuleList(Block(width, dropout, attention, make_mlp(width)) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        self.output = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.output(self.norm(x))


def token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    targets = labels.to(logits.device).flatten()
    return F.cross_entropy(logits.flatten(0, 1), targets, reduction="none").view(labels.shape)


@torch.no_grad()
def continue_text(model: Decoder, prompt: bytes, length: int) -> str:
    model.eval()
    tokens, generator = list(prompt), torch.Generator().manual_seed(0)
    for _ in range(length):
        logits = model(torch.tensor([tokens[-model.context :]], device=model.positions.device))[0, -1].float().cpu()
        tokens.append(int(torch.multinomial((logits / 0.6).softmax(-1), 1, generator=generator)))
    return "".join(c if c.isprintable() else " " for c in bytes(tokens).decode(errors="replace"))
