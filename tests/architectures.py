"""A tiny model of each architecture that users train, with windows and switches shorter than the tests' rows."""

import torch
import transformers

from tests.support import EOS, PAD, VOCAB, tiny_model

WINDOW = 4
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}


def longrope(switch):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": switch, **factors}
    return {"rope_parameters": rope, "original_max_position_embeddings": switch, "max_position_embeddings": 4 * switch}


# Each name's kind of model, and its settings.
PACKED = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "gemma2": ("gemma2", SLIDING | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", SLIDING),
    "gemma4": (
        "gemma4_text",
        {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": SLIDING["layer_types"] * 2}
        | {"sliding_window": WINDOW, "global_head_dim": 16, "final_logit_softcapping": 2.0}
        | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 4},
    ),
    "gpt-oss": ("gpt_oss", SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}),
    "olmo3": ("olmo3", SLIDING),
    "cohere": ("cohere", {"logit_scale": 0.5}),
    "cohere2": ("cohere2", SLIDING | {"logit_scale": 0.5}),
    "granite": ("granite", {"logits_scaling": 2.0, "attention_multiplier": 0.3}),
    "phi4-mini": ("phi3", longrope(4096) | {"sliding_window": 262144}),
    "qwen3-moe-without-router-loss": ("qwen3_moe", EXPERTS | {"router_aux_loss_coef": 0.0}),
    "gemma3-vision": ("gemma3", SLIDING),
    "qwen2.5-vl": ("qwen2_5_vl", {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}),
    "qwen3-vl": ("qwen3_vl", {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}),
}
RECURRENT = {
    "qwen3.5": ("qwen3_5_text", DELTA_NET),
    "qwen3-next": (
        "qwen3_next",
        DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 8, "router_aux_loss_coef": 0.0},
    ),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}
OTHERS = {"qwen3-moe": ("qwen3_moe", EXPERTS), "phi3-longrope": ("phi3", longrope(16))}
ARCHITECTURES = PACKED | RECURRENT | OTHERS

_VISION = {
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 8, "patch_size": 4},
    "qwen2_5_vl": {"depth": 1, "num_heads": 1, "out_hidden_size": 32},
    "qwen3_vl": {"depth": 1, "num_heads": 1, "out_hidden_size": 32, "deepstack_visual_indexes": []},
}


def tiny(name, **overrides):
    kind, settings = ARCHITECTURES[name]
    settings = {"hidden_size": 32, "head_dim": 8} | settings | overrides
    if kind not in _VISION:
        return tiny_model(kind, **settings)
    torch.manual_seed(0)
    text = {"vocab_size": VOCAB, "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": None}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text | {"initializer_range": 0.2} | settings,
        vision_config={"hidden_size": 8, "intermediate_size": 8} | _VISION[kind],
        **({"mm_tokens_per_image": 4} if kind == "gemma3" else {}),
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def plain_varlen(query, key, value, segments, scale, window):
    """What FlashAttention's variable-length kernel is documented to compute, one segment at a time."""
    query_starts, key_starts = segments.query_starts.tolist(), segments.key_starts.tolist()
    assert segments.query_starts.dtype == segments.key_starts.dtype == torch.int32
    assert (query_starts[-1], key_starts[-1]) == (len(query), len(key))
    key, value = (states.repeat_interleave(query.size(1) // states.size(1), dim=1) for states in (key, value))
    outputs = []
    for q0, q1, k0, k1 in zip(query_starts, query_starts[1:], key_starts, key_starts[1:], strict=False):
        assert q1 - q0 <= segments.most_queries and k1 - k0 <= segments.most_keys
        distance = (torch.arange(q0 - q1, 0)[:, None] - torch.arange(k0 - k1, 0)).to(query.device)
        scores = torch.einsum("qhd,khd->hqk", query[q0:q1], key[k0:k1]).float() * scale
        weights = scores.masked_fill((distance < 0) | (distance >= (window or k1)), -torch.inf).softmax(dim=-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights.to(value.dtype), value[k0:k1]))
    return torch.cat(outputs)
