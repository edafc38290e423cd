"""Small models of four families, in two sets: one to fit the diagnosis on, and one to report on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

VOCABULARY, CLASSES, WIDTH, LENGTH = 256, 10, 32, 32


class _WideLayerNorm(nn.LayerNorm):
    """Torch's CPU kernel sums in its input's dtype, which is a fault of its own, and no part of a healthy run."""

    def forward(self, x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        normed = F.layer_norm(x.to(wide), self.normalized_shape, self.weight.to(wide), self.bias.to(wide), self.eps)
        return normed.to(x.dtype)


@dataclass(frozen=True)
class Architecture:
    family: str
    model_class: str
    options: Callable[[int], dict[str, Any]]

    def build(self, depth: int, seed: int) -> nn.Module:
        model_class = getattr(transformers, self.model_class)
        config = model_class.config_class(**self.options(depth))
        torch.manual_seed(seed)
        model = model_class(config).train()
        for norm in model.modules():
            if type(norm) is nn.LayerNorm:
                norm.__class__ = _WideLayerNorm
        return model

    def batch(self, seed: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(seed)
        if self.family == "convolutional":
            return torch.randn(8, 3, 32, 32, generator=generator), torch.randint(CLASSES, (8,), generator=generator)
        zipf = 1 / torch.arange(1.0, VOCABULARY + 1) ** 1.5
        tokens = torch.multinomial(zipf, 32 * (LENGTH + 1), True, generator=generator).view(32, -1)
        return tokens[:, :-1], tokens[:, 1:]


def loss_of(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    logits = model(batch[0]).logits
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, -2), batch[1].flatten(), reduction="sum")


def _text(**options: Any) -> Callable[[int], dict[str, Any]]:
    common = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_attention_heads": 2, "use_cache": False}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None, "tie_word_embeddings": False}
    return lambda depth: common | tokens | {"num_hidden_layers": depth, "max_position_embeddings": LENGTH} | options


def _image(**options: Any) -> Callable[[int], dict[str, Any]]:
    return lambda depth: {"num_labels": CLASSES, "hidden_sizes": [16, 32], "depths": [depth // 2] * 2} | options


_LLAMA = {"intermediate_size": 2 * WIDTH, "num_key_value_heads": 2}
_EXPERTS = _LLAMA | {"num_experts_per_tok": 2, "experts_implementation": "eager"}
_BERT = {"intermediate_size": 2 * WIDTH, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

SETS = {
    "fit": {
        "GPT-2": Architecture("decoder", "GPT2LMHeadModel", _text(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)),
        "ELECTRA": Architecture(
            "encoder", "ElectraForMaskedLM", _text(**_BERT, embedding_size=WIDTH, hidden_act="relu")
        ),
        "ResNet": Architecture(
            "convolutional", "ResNetForImageClassification", _image(embedding_size=16, layer_type="basic")
        ),
        "RegNet": Architecture(
            "convolutional", "RegNetForImageClassification", _image(embedding_size=16, groups_width=8)
        ),
        "BiT": Architecture(
            "convolutional", "BitForImageClassification", _image(embedding_size=16, num_groups=4, hidden_sizes=[32, 64])
        ),
        "Mixtral": Architecture("experts", "MixtralForCausalLM", _text(**_EXPERTS, num_local_experts=4)),
    },
    "held-out": {
        "Llama": Architecture("decoder", "LlamaForCausalLM", _text(**_LLAMA)),
        "BERT": Architecture("encoder", "BertForMaskedLM", _text(**_BERT)),
        # With its usual layer scale of 1e-6, fp16 gradients really do underflow to zero.
        "ConvNeXt": Architecture(
            "convolutional", "ConvNextForImageClassification", _image(num_stages=2, layer_scale_init_value=0.1)
        ),
        "OLMoE": Architecture("experts", "OlmoeForCausalLM", _text(**_EXPERTS, num_experts=6)),
    },
}
