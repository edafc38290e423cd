"""Tiny models of transformers' own, in folders such as the hub serves."""

import copy

import peft
import tokenizers
import torch
import transformers

_LAYERS = {
    "vocab_size": 61,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 20,
}
_EXPERTS = _LAYERS | {"num_key_value_heads": 2, "num_experts_per_tok": 2}
TOKENS = torch.arange(3, 11).view(2, 4)

KINDS = {
    "llama": ("LlamaForCausalLM", _LAYERS | {"tie_word_embeddings": True}),
    "gemma": ("Gemma3ForCausalLM", _LAYERS | {"num_key_value_heads": 1, "head_dim": 8}),
    "mixtral": ("MixtralForCausalLM", _EXPERTS | {"num_local_experts": 11}),
    "qwen": ("Qwen3MoeForCausalLM", _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 61, "n_positions": 8, "n_embd": 12, "n_layer": 2, "n_head": 2}),
    "bert": ("BertForMaskedLM", _LAYERS),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": 61, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1}),
}

_SMALL_IMAGES = _LAYERS | {"image_size": 8, "patch_size": 4}
_LATENT = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 4)
_ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 8}
_BOTH_HALVES = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "d_model": 16}

# Each has files that differ from its `state_dict` in another way.
OTHER_KINDS = {
    "deepseek": ("DeepseekV3ForCausalLM", _EXPERTS | _LATENT | _ROUTED),
    "llava": ("LlavaForConditionalGeneration", {"text_config": _LAYERS, "vision_config": _SMALL_IMAGES}),
    "marian": ("MarianMTModel", _BOTH_HALVES | {"vocab_size": 61, "pad_token_id": 0, "decoder_start_token_id": 0}),
    "vit": ("ViTForImageClassification", _SMALL_IMAGES),
}


def build(kind="llama", seed=0, **changes):
    torch.manual_seed(seed)
    name, options = (KINDS | OTHER_KINDS)[kind]
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**copy.deepcopy(options) | changes)).eval()


def publish(folder, kind="llama", **options):
    """With a tokenizer of one letter a token."""
    model = build(kind)
    if model.can_generate():
        model.generation_config.repetition_penalty = 1.25
    model.save_pretrained(folder, **options)
    letters = tokenizers.models.BPE({chr(62 + number): number for number in range(61)}, [], unk_token="?")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(letters)).save_pretrained(folder)
    return folder


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": "all-linear"} | options))


@torch.no_grad()
def logits_of(model):
    return model.eval()(
        input_ids=TOKENS, **{"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    ).logits
