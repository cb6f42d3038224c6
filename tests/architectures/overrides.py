"""What no rule finds. A key names one or more architectures."""

from functools import partial

import torch
from torch import arange, ones, tensor, zeros

from .shrinking import WIDTH

TOKENS = 16

# Every run has the same inputs.
_SEEDED = torch.Generator().manual_seed(0)
rand, randn = (partial(draw, generator=_SEEDED) for draw in (torch.rand, torch.randn))


def _by_name(table):
    found = {}
    for names, values in table.items():
        for name in names.split():
            found[name] = found.get(name, {}) | values
    return found


_PATCHES = {"in_channels": 4, "patch_size": 2, "sample_size": 8}
_HALF_ROTARY = {"rope_parameters.partial_rotary_factor": 0.5, "head_dim": 128}

# Fields to set once the config has been shrunk. A dot leads into a part of it.
SETTINGS = _by_name(
    {
        "albert": {"num_hidden_groups": 4},
        "align": {"vision_config.depth_coefficient": 1.0},
        "blip-2 instructblip": {"image_token_index": 1000},
        "bloom": {"hidden_size": WIDTH, "n_layer": 4},
        "chameleon": {"vocabulary_map": {"<image>": 1000}},
        "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0},
        "efficientnet": {"depth_coefficient": 1.0},
        "emu3": {"vocabulary_map": {"<image>": 1000, "<|extra_200|>": 1001}},
        "esm": {"vocab_size": 64, "pad_token_id": 1},
        "gemma3": {"mm_tokens_per_image": 4},
        "glm46v glm4v glm4v_moe glm_image glmga": {
            f"text_config.{name}": value for name, value in _HALF_ROTARY.items()
        },
        "glm4v_text glm4v_moe_text glm_image_text": _HALF_ROTARY,
        "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
        "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
        "llama4": {"vision_config.intermediate_size": 4 * WIDTH},
        "llava_next llava_next_video": {"image_grid_pinpoints": [[112, 112]]},
        "mamba2": {"num_heads": 8},
        "patchtsmixer patchtst": {"d_model": WIDTH, "num_hidden_layers": 6, "num_layers": 6},
        "perceiver": {"d_latents": WIDTH, "num_self_attends_per_block": 4},
        "sam sam_hq": {"prompt_encoder_config.image_embedding_size": 8},
        "sam2_hiera_det_model": {"image_size": [256, 256]},
        "vjepa2": {"frames_per_clip": 2},
        "wav2vec2-bert wav2vec2-conformer": {"vocab_size": 32},
        "xmod": {"default_language": "en_XX"},
        "zamba2": {"mamba_headdim": 64, "attention_head_dim": 128, "attention_hidden_size": 512},
        "AsymmetricAutoencoderKL": {"down_block_out_channels": [128], "layers_per_down_block": 2},
        "AuraFlowTransformer2DModel": {"attention_head_dim": 128, "num_attention_heads": 2},
        "AutoencoderKL AutoencoderKLTemporalDecoder VQModel": {"block_out_channels": [128]},
        "AutoencoderKLHunyuanImage": {
            **dict.fromkeys(("in_channels", "out_channels"), 3),
            **dict.fromkeys(("layers_per_block", "spatial_compression_ratio"), 2),
            "latent_channels": 4,
            "block_out_channels": [64, 128],
            "sample_size": 32,
        },
        "AutoencoderKLMiniMaxH3 AutoencoderKLPH3Image": {"decoder_num_attention_heads": 4},
        "ControlNetUnionModel": {"addition_time_embed_dim": 8}
        | dict.fromkeys(("num_trans_channel", "num_proj_channel"), 32),
        "DreamLiteTransformer2DModel Transformer2DModel": {
            "in_channels": 32,
            "num_layers": 3,
            "cross_attention_dim": WIDTH,
        },
        "DreamLiteUNetModel I2VGenXLUNet UNet3DConditionModel": {"attention_head_dim": 8},
        "EasyAnimateTransformer3DModel": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
        "HiDreamImageTransformer2DModel": {
            "patch_size": 2,
            "caption_channels": [WIDTH] * 2,
            "axes_dims_rope": [64, 32, 32],
            "llama_layers": [0] * 8,
        },
        "HunyuanDiT2DControlNetModel HunyuanDiT2DModel": _PATCHES
        | {"text_len": TOKENS, "text_len_t5": TOKENS, "use_style_cond_and_image_meta_size": False},
        "Kandinsky3UNet": {"groups": 4, "attention_head_dim": 8},
        "LatteTransformer3DModel": _PATCHES
        | {"out_channels": 4, "video_length": 5, "norm_type": "ada_norm_single"}
        | dict.fromkeys(("caption_channels", "cross_attention_dim"), WIDTH),
        "LTX2VideoTransformer3DModel": {"audio_attention_head_dim": 128},
        "Lumina2Transformer2DModel": {"axes_dim_rope": [16, 24, 24]},
        "PixArtTransformer2DModel": {"use_additional_conditions": False},
        "UNet1DModel": {"extra_in_channels": 64, "block_out_channels": [32, 128, 128]},
        "UNetSpatioTemporalConditionModel": {"num_attention_heads": 4},
    }
)

_TEXT, _POOLED, _MASK = randn(1, TOKENS, WIDTH), randn(1, WIDTH), ones(1, TOKENS, dtype=bool)
_IDS, _TIME, _PICTURE = arange(TOKENS)[None], tensor([3.0]), randn(1, 3, 256, 256)

# Inputs that replace the guesses, or add to them.
INPUTS = _by_name(
    {
        "blip_2_qformer": {"query_embeds": _TEXT, "encoder_hidden_states": _TEXT},
        "bros": {"bbox": rand(1, TOKENS, 8)},
        "kosmos-2": {"image_embeds_position_mask": arange(80)[None] < 64}
        | {"input_ids": arange(80)[None]},
        "lxmert": {"visual_feats": randn(1, 4, WIDTH), "visual_pos": randn(1, 4, 4)},
        "oneformer": {"task_inputs": arange(77)[None]},
        "pix2struct": {"flattened_patches": rand(1, TOKENS, WIDTH + 2)},
        "timesfm": {"past_values_padding": zeros(1, 512), "freq": tensor([[0]])},
        "udop": {"bbox": rand(1, TOKENS, 4)},
        "AceStepTransformer1DModel": {
            "hidden_states": randn(1, TOKENS, 64),
            "timestep_r": _TIME,
            "context_latents": randn(1, TOKENS, 128),
        },
        "AnimaTextConditioner": {"target_input_ids": _IDS},
        "AnyFlowTransformer3DModel": dict.fromkeys(("timestep", "r_timestep"), ones(1, 2)),
        "AutoencoderKLLTX2Video": {"sample": randn(1, 3, 9, 64, 64)},
        "AutoencoderKLMochi": {"sample": randn(1, 3, 7, 16, 16)},
        "BriaFiboTransformer2DModel": {"text_encoder_layers": [_TEXT] * 8},
        "CogVideoXTransformer3DModel ConsisIDTransformer3DModel": {
            "encoder_hidden_states": randn(1, 226, WIDTH)
        },
        "ControlNetModel": {"controlnet_cond": _PICTURE},
        "ControlNetUnionModel": {
            "controlnet_cond": [_PICTURE],
            "control_type": ones(1, 6),
            "control_type_idx": [0],
        },
        "EasyAnimateTransformer3DModel": {"encoder_hidden_states_t5": None},
        "ErnieImageTransformer2DModel": {"text_bth": _TEXT, "text_lens": tensor([TOKENS])},
        "GlmImageTransformer2DModel": {"prior_token_id": _IDS, "prior_token_drop": ~_MASK[:, 0]},
        "HiDreamImageTransformer2DModel": {"encoder_hidden_states_llama3": _TEXT[None]},
        "HunyuanDiT2DControlNetModel HunyuanDiT2DModel": dict.fromkeys(
            ("text_embedding_mask", "text_embedding_mask_t5"), _MASK
        ),
        "HunyuanVideo15Transformer3DModel": {
            "image_embeds": _TEXT,
            "encoder_hidden_states_2": _TEXT,
            "encoder_attention_mask_2": _MASK,
        },
        "I2VGenXLUNet": {
            "fps": _TIME,
            "image_latents": randn(1, 4, 5, 32, 32),
            "image_embeddings": _POOLED,
        },
        "Kandinsky5Transformer3DModel": {
            "hidden_states": randn(1, 2, 8, 8, 4),
            "visual_rope_pos": [arange(2), arange(4), arange(4)],
            "text_rope_pos": arange(TOKENS),
        },
        "Kandinsky6SRLatentUpscalerBank": {"scale": 2},
        "Kandinsky6SRTransformer3DModel": {"hidden_states": randn(1, 2, 8, 8, 129)},
        "Krea2Transformer2DModel": {
            "encoder_hidden_states": randn(1, TOKENS, 4, WIDTH),
            "position_ids": zeros(2 * TOKENS, 3),
        },
        "LTX2VideoTransformer3DModel": {
            "audio_hidden_states": randn(1, TOKENS, 128),
            "audio_encoder_hidden_states": _TEXT,
            "audio_num_frames": TOKENS,
        },
        "LTXVideoTransformer3DModel LTX2VideoTransformer3DModel": {"num_frames": 1}
        | dict.fromkeys(("height", "width"), 4),
        "PriorTransformer": {
            "hidden_states": _POOLED,
            "proj_embedding": _POOLED,
            "encoder_hidden_states": randn(1, 77, WIDTH),
        },
        "StableAudio3DiTModel": {"global_hidden_states": _POOLED},
        "StableAudioDiTModel": {"global_hidden_states": _POOLED[None]},
        "StableCascadeUNet": {"clip_text_pooled": randn(1, 1, 1280)},
        "UNet1DModel": {"sample": randn(1, 2, 256)},
        "UNet3DConditionModel": {"sample": randn(1, 4, 2, 16, 16)},
        "UNetControlNetXSModel": {"sample": randn(1, 4, 32, 32), "controlnet_cond": _PICTURE},
        "UNetMotionModel": {
            "sample": randn(1, 4, 2, 16, 16),
            "encoder_hidden_states": randn(2, TOKENS, WIDTH),
        },
        "UNetSpatioTemporalConditionModel": {"added_time_ids": ones(1, 1)},
        "WanVACETransformer3DModel": {"control_hidden_states": randn(1, 96, 5, 8, 8)},
        "ZImageTransformer2DModel": {
            "x": [randn(16, 1, 8, 8)],
            "t": _TIME,
            "cap_feats": [_TEXT[0]],
        },
    }
)
