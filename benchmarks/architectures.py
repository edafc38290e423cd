"""Models of several families, in two sets: one to fit the diagnosis on, and one to report on."""

from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

VOCABULARY, CLASSES, WIDTH, LENGTH = 512, 10, 32, 32

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Architecture:
    model_class: str
    options: Callable[[int], dict[str, Any]] | None = None  # By depth.
    pretrained: str | None = None  # Its name on the hub.
    loss_scale: int = 1024  # In fp16.

    @property
    def takes_images(self) -> bool:
        return self.model_class.endswith("ImageClassification")

    def build(self, depth: int, seed: int) -> nn.Module:
        model_class = getattr(transformers, self.model_class)
        torch.manual_seed(seed)
        if self.options is None:
            return model_class.from_pretrained(self.pretrained, dtype=torch.float32, num_labels=CLASSES).eval()
        return model_class(model_class.config_class(**self.options(depth))).train()

    def batch(self, rows: int, seed: int) -> Batch:
        generator = torch.Generator().manual_seed(seed)
        if self.takes_images:
            return torch.randn(rows, 3, 32, 32, generator=generator), torch.randint(
                CLASSES, (rows,), generator=generator
            )
        if self.pretrained is None:
            zipf = 1 / torch.arange(1.0, VOCABULARY + 1) ** 1.3
            tokens = torch.multinomial(zipf, rows * (LENGTH + 1), True, generator=generator).view(rows, -1)
            return tokens[:, :-1], tokens[:, 1:]
        # Most CPUs are slow in 16 bits, so one short passage stands for the rows.
        words = " ".join(topics.values()).split()
        first = int(torch.randint(len(words) - 99, (), generator=generator))
        text = transformers.AutoTokenizer.from_pretrained(self.pretrained)(" ".join(words[first : first + 99]))
        tokens = torch.tensor([text["input_ids"][: 2 * rows + 1]])
        return tokens[:, :-1], tokens[:, 1:]


def loss_of(model: Any, batch: Batch) -> Tensor:
    """The mean over its tokens or images."""
    inputs = batch[0].to(next(model.parameters()).dtype) if batch[0].is_floating_point() else batch[0]
    logits = model(inputs, **{"decoder_input_ids": inputs} if model.config.is_encoder_decoder else {}).logits
    return F.cross_entropy(
        logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, -2), batch[1].flatten()
    )


def _text(**options: Any) -> Callable[[int], dict[str, Any]]:
    common = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_attention_heads": 2, "use_cache": False}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None, "tie_word_embeddings": False}
    return lambda depth: common | tokens | {"num_hidden_layers": depth, "max_position_embeddings": LENGTH} | options


def _image(**options: Any) -> Callable[[int], dict[str, Any]]:
    return lambda depth: {"num_labels": CLASSES, "hidden_sizes": [16, 32], "depths": [depth // 2] * 2} | options


def _mobile(depth: int) -> dict[str, Any]:
    return {"num_labels": CLASSES, "depth_multiplier": depth / 16, "classifier_dropout_prob": 0.0}


def _patches(depth: int) -> dict[str, Any]:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 2}
    return sizes | {"num_hidden_layers": depth, "num_labels": CLASSES, "image_size": 32, "patch_size": 8}


_LLAMA = {"intermediate_size": 2 * WIDTH, "num_key_value_heads": 2}
_EXPERTS = _LLAMA | {"num_experts_per_tok": 2, "experts_implementation": "eager"}
_BERT = {"intermediate_size": 2 * WIDTH, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_TIED = {"tie_word_embeddings": True}

SETS = {
    "fit": {
        "GPT-2": Architecture("GPT2LMHeadModel", _text(**_TIED, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)),
        "Llama": Architecture("LlamaForCausalLM", _text(**_LLAMA)),
        "BERT": Architecture("BertForMaskedLM", _text(**_BERT, **_TIED)),
        "ELECTRA": Architecture("ElectraForMaskedLM", _text(**_BERT, embedding_size=WIDTH, hidden_act="relu")),
        "ResNet": Architecture("ResNetForImageClassification", _image(embedding_size=16, layer_type="basic")),
        "RegNet": Architecture("RegNetForImageClassification", _image(embedding_size=16, groups_width=8)),
        # With its usual layer scale of 1e-6, fp16 gradients really do underflow to zero.
        "ConvNeXt": Architecture("ConvNextForImageClassification", _image(num_stages=2, layer_scale_init_value=0.1)),
        "Mixtral": Architecture("MixtralForCausalLM", _text(**_EXPERTS, num_local_experts=4)),
        "OLMoE": Architecture("OlmoeForCausalLM", _text(**_EXPERTS, num_experts=6)),
        "distilgpt2": Architecture("GPT2LMHeadModel", pretrained="distilbert/distilgpt2"),
        "Flan-T5": Architecture("T5ForConditionalGeneration", pretrained="google/flan-t5-small"),
        "MiniLM": Architecture("BertForMaskedLM", pretrained="sentence-transformers/all-MiniLM-L6-v2"),
        "Gemma 3": Architecture("Gemma3ForCausalLM", _text(**_LLAMA, **_TIED, head_dim=16)),
        "GPT-NeoX": Architecture("GPTNeoXForCausalLM", _text(intermediate_size=2 * WIDTH)),
        "ViT": Architecture("ViTForImageClassification", _patches),
        "Qwen3-MoE": Architecture("Qwen3MoeForCausalLM", _text(**_EXPERTS, num_experts=8, moe_intermediate_size=16)),
        "SmolLM2": Architecture("LlamaForCausalLM", pretrained="HuggingFaceTB/SmolLM2-135M-Instruct"),
        "DistilBERT": Architecture("DistilBertForMaskedLM", pretrained="distilbert/distilbert-base-uncased"),
        "Phi": Architecture("PhiForCausalLM", _text(**_LLAMA)),
        "OPT": Architecture(
            "OPTForCausalLM", _text(**_TIED, ffn_dim=2 * WIDTH, word_embed_proj_dim=WIDTH, dropout=0.0)
        ),
        "Swin": Architecture(
            "SwinForImageClassification",
            _image(image_size=32, embed_dim=16, num_heads=[2, 2], window_size=4, drop_path_rate=0.0),
        ),
        "Granite MoE": Architecture("GraniteMoeForCausalLM", _text(**_EXPERTS, num_local_experts=4)),
        "RoBERTa": Architecture("RobertaForMaskedLM", pretrained="FacebookAI/roberta-base"),
        "DINOv2": Architecture("Dinov2ForImageClassification", pretrained="facebook/dinov2-small"),
        "MobileNetV1": Architecture("MobileNetV1ForImageClassification", _mobile, loss_scale=1),
        "MobileNetV2": Architecture("MobileNetV2ForImageClassification", _mobile, loss_scale=1),
        "PoolFormer": Architecture(
            "PoolFormerForImageClassification",
            _image(num_encoder_blocks=2, patch_sizes=[7, 3], strides=[4, 2], layer_scale_init_value=0.1),
        ),
        "StableLM": Architecture("StableLmForCausalLM", _text(**_LLAMA)),
        "Falcon": Architecture("FalconForCausalLM", _text(**_TIED)),
        "DeBERTa": Architecture("DebertaV2ForMaskedLM", _text(**_BERT)),
        "Phi-MoE": Architecture("PhimoeForCausalLM", _text(**_EXPERTS, num_local_experts=4, router_jitter_noise=0.0)),
        "DeiT": Architecture("DeiTForImageClassification", _patches),
        "ConvNeXt V2": Architecture("ConvNextV2ForImageClassification", _image(num_stages=2)),
        "BEiT": Architecture("BeitForImageClassification", lambda depth: _patches(depth) | {"drop_path_rate": 0.0}),
        "Bottleneck ResNet": Architecture(
            "ResNetForImageClassification", _image(embedding_size=16, layer_type="bottleneck"), loss_scale=16
        ),
        "BERT base": Architecture("BertForMaskedLM", pretrained="google-bert/bert-base-cased"),
        "Mistral": Architecture("MistralForCausalLM", _text(**_LLAMA)),
        "OLMo 2": Architecture("Olmo2ForCausalLM", _text(**_LLAMA)),
        "StarCoder2": Architecture("Starcoder2ForCausalLM", _text(**_LLAMA, **_TIED)),
        "RoFormer": Architecture("RoFormerForMaskedLM", _text(**_BERT)),
        "Qwen2-MoE": Architecture(
            "Qwen2MoeForCausalLM",
            _text(**_EXPERTS, num_experts=6, moe_intermediate_size=16, shared_expert_intermediate_size=16),
        ),
        "FlexOlmo": Architecture("FlexOlmoForCausalLM", _text(**_EXPERTS, num_experts=4)),
        "FocalNet": Architecture(
            "FocalNetForImageClassification", _image(image_size=32, embed_dim=16, drop_path_rate=0.0)
        ),
        "BiT": Architecture("BitForImageClassification", _image(embedding_size=16, num_groups=4), loss_scale=16),
        "GPT-2, pretrained": Architecture("GPT2LMHeadModel", pretrained="openai-community/gpt2"),
    },
    "held-out": {
        "Qwen2": Architecture("Qwen2ForCausalLM", _text(**_LLAMA)),
        "Cohere": Architecture("CohereForCausalLM", _text(**_LLAMA, **_TIED)),
        "BLOOM": Architecture("BloomForCausalLM", _text(**_TIED)),
        "MPNet": Architecture("MPNetForMaskedLM", _text(**_BERT, max_position_embeddings=LENGTH + 2)),
        "gpt-oss": Architecture("GptOssForCausalLM", _text(**_EXPERTS, num_local_experts=6, head_dim=16)),
        "ERNIE MoE": Architecture(
            "Ernie4_5_MoeForCausalLM", _text(**_EXPERTS, moe_num_experts=6, moe_k=2, moe_intermediate_size=16)
        ),
        "SegFormer": Architecture(
            "SegformerForImageClassification", _image(num_encoder_blocks=2, sr_ratios=[2, 1], drop_path_rate=0.0)
        ),
        "I-JEPA": Architecture("IJepaForImageClassification", _patches),
        "T5": Architecture("T5ForConditionalGeneration", pretrained="google-t5/t5-small"),
        "BERT uncased": Architecture("BertForMaskedLM", pretrained="google-bert/bert-base-uncased"),
    },
}
