"""The supported families, by the `model_type` of their config."""

from tailrace.models.families import classic, dense, encoder_decoders, encoders, experts, gemma, hybrid
from tailrace.models.families.base import Family

FAMILIES: dict[str, type[Family]] = {
    "llama": Family,
    "mistral": dense.Mistral,
    "ministral": dense.Mistral,
    "ministral3": dense.Ministral3,
    "qwen2": dense.Qwen2,
    "qwen3": dense.Qwen3,
    "qwen3_vl_text": dense.Qwen3,
    "smollm3": dense.SmolLM3,
    "phi": dense.Phi2,
    "phi3": dense.Phi3,
    "olmo2": dense.Olmo2,
    "olmo3": dense.Olmo3,
    "granite": dense.Granite,
    "gpt_neox": dense.GptNeoX,
    "gemma": gemma.Gemma,
    "gemma2": gemma.Gemma2,
    "gemma3_text": gemma.Gemma3,
    "gemma4_text": gemma.Gemma4,
    "gemma4_unified_text": gemma.Gemma4,
    "mixtral": experts.Mixtral,
    "granitemoe": experts.GraniteMoe,
    "qwen2_moe": experts.Qwen2Moe,
    "qwen3_moe": experts.Qwen3Moe,
    "gpt_oss": experts.GptOss,
    "qwen3_next": hybrid.Qwen3Next,
    "qwen3_5_text": hybrid.Qwen35,
    "qwen3_5_moe_text": hybrid.Qwen35Moe,
    "gpt2": classic.Gpt2,
    "openai-gpt": classic.Gpt,
    "opt": classic.Opt,
    "xglm": classic.Xglm,
    "bert": encoders.Bert,
    "distilbert": encoders.DistilBert,
    "roberta": encoders.Roberta,
    "xlm-roberta": encoders.Roberta,
    "mpnet": encoders.MpNet,
    "modernbert": encoders.ModernBert,
    "t5": encoder_decoders.T5,
    "bart": encoder_decoders.Bart,
}

# Checkpoints whose language model is served alone, and its type if the config does not say.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}

__all__ = ["FAMILIES", "MULTIMODAL", "Family"]
