"""Guesses at a model's inputs, from the names in its `forward`. The fullest come first."""

import contextlib
import inspect

import torch
from torch import ones, randn, tensor

from .overrides import INPUTS, TOKENS
from .shrinking import WIDTH


def setting(config, names, default=None):
    """The first of those fields that is set."""
    values = (getattr(config, name, None) for name in names.split())
    return next((value for value in values if value), default)


def _accepted(function, inputs):
    names = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in names}


def _pair(size):
    return tuple(size)[-2:] if isinstance(size, list | tuple) else (size, size)


def _prompt(*special):
    return torch.cat([torch.randint(3, 20, (1, TOKENS)), tensor([special], dtype=int)], 1)


def _pictures(config):
    vision = setting(config, "vision_config encoder", config)
    size = _pair(setting(vision, "image_size", 128))
    channels, patch = setting(vision, "num_channels", 3), _pair(setting(vision, "patch_size", 16))
    image, sizes = randn(1, channels, *size), tensor([size])
    video = randn(1, setting(vision, "num_frames frames_per_clip", 2), channels, *size)
    yield {"pixel_values": image, "image_sizes": sizes}
    yield {"pixel_values": image}
    yield {"pixel_values": video, "image_sizes": sizes}
    grids = dict.fromkeys(("grid_thw", "image_grid_thw"), tensor([[1, 4, 4]]))
    flat = channels * patch[0] * patch[1] * setting(vision, "temporal_patch_size", 1)
    for patches in (randn(16, flat), randn(16, 2 * flat), randn(16, channels, *patch)):
        yield {"pixel_values": patches, "hidden_states": patches, **grids}
    shapes = {"spatial_shapes": tensor([[4, 4]]), "pixel_attention_mask": ones(1, 16, dtype=int)}
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    yield {"pixel_values": randn(1, 16, flat), **shapes}
    places = dict.fromkeys(("pixel_position_ids", "image_position_ids"), places)
    yield {"pixel_values": randn(1, 36, flat), **places}
    yield {"pixel_values_videos": video}


def _sounds(config):
    audio = setting(config, "audio_config encoder_config", config)
    bins = setting(audio, "num_mel_bins feature_projection_input_dim input_feat_per_channel", 80)
    frames = 2 * min(setting(audio, "max_source_positions", 50), 1500)
    for shape in ((1, 3840), (1, 1, 3840), (1, setting(config, "max_length", 64), bins)):
        yield {"input_values": randn(shape)}
    for width in (bins, 128):
        mask = ones(1, 64, dtype=bool)
        yield {"input_features": randn(1, 64, width), "input_features_mask": mask}
    masks = ("input_features_mask", "feature_attention_mask")
    masks = dict.fromkeys(masks, ones(1, frames, dtype=int))
    yield {"input_features": randn(1, bins, frames), **masks}


def _placeholders(model, medium, inputs):
    """As many of the medium's tokens as it has features."""
    token = setting(model.config, f"{medium}_token_id {medium}_token_index")
    with contextlib.suppress(Exception):
        owner = model if hasattr(model, f"get_{medium}_features") else model.base_model
        encode = getattr(owner, f"get_{medium}_features")
        features = encode(**_accepted(encode, inputs))
        features = getattr(features, "pooler_output", features)
        return [int(token)] * sum(each.numel() // each.shape[-1] for each in features)
    return []


def for_transformers(model):
    config, text = model.config, {"input_ids": _prompt()}
    takes_text = bool(_accepted(model.forward, text))
    rest = {"decoder_input_ids": _prompt(), "qformer_input_ids": _prompt()}
    for medium, guesses in (("image", _pictures), ("audio", _sounds)):
        for guess in guesses(config):
            if not {next(iter(guess)), "grid_thw"} & set(_accepted(model.forward, guess)):
                continue
            special = _placeholders(model, medium, guess) if takes_text else []
            prompt = {"input_ids": _prompt(*special)}
            kinds = {"mm_token_type_ids": tensor([[0] * TOKENS + [1] * len(special)])}
            yield guess | prompt | kinds | rest
            if takes_text:
                yield guess | prompt | rest | {"attention_mask": ones(1, TOKENS + len(special))}
    yield text | rest
    yield text | {"use_cache": False, "attention_mask": ones(1, TOKENS, dtype=int)}
    length = setting(config, "context_length", 64)
    for shape in ((1, length), (1, length, setting(config, "num_input_channels", 1))):
        yield {"past_values": randn(shape)}
    hidden = randn(1, TOKENS, setting(config, "hidden_size", WIDTH))
    yield {"inputs_embeds": hidden, "hidden_states": hidden}


def for_diffusers(model):
    config = model.config
    names = "in_channels in_visual_dim io_channels audio_channels latent_channels latent_dim"
    channels = setting(config, names, 3)
    text = randn(1, TOKENS, WIDTH)
    mask, size, time = ones(1, TOKENS, dtype=bool), tensor([[64.0, 64.0]]), tensor([3.0])
    axes = len(setting(config, "axes_dims_rope", "thw"))
    needed = {
        **dict.fromkeys(("timestep", "timesteps", "timestep_ratio"), time),
        **dict.fromkeys(("encoder_hidden_states", "encoder_hidden_states_t5"), text),
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), size),
        **dict.fromkeys(("img_ids", "txt_ids"), torch.randint(4, (TOKENS, axes)).float()),
        **dict.fromkeys(("pooled_projections", "pooled_embeds"), randn(1, WIDTH)),
        "img_shapes": [[(1, 4, 4)]],
    }
    masks = dict.fromkeys(("encoder_attention_mask", "encoder_hidden_states_mask"), mask)
    labels = dict.fromkeys(("class_labels", "timestep"), time.long())
    extras = ({}, masks, masks | {"guidance": time, "image_embeds": text}, labels)
    side = 32 if "sample" in inspect.signature(model.forward).parameters else 8
    layouts = (
        (1, channels, side, side),
        (1, TOKENS, channels),
        (1, channels, 5, side, side),
        (1, 2, channels, side, side),
        (1, channels, 4096 if channels < 3 else TOKENS),
        (1, TOKENS, WIDTH),
        (1, channels, 1, side, side),
        (1, 3, side, side),
        (1, 1, 4096),
    )
    first = next(iter(inspect.signature(model.forward).parameters))
    for extra in extras:
        for layout in layouts:
            yield needed | extra | {first: randn(layout), "controlnet_cond": randn(layout)}


def guesses(architecture, model):
    guess = for_transformers if architecture.library == "transformers" else for_diffusers
    known, tried = INPUTS.get(architecture.name, {}), set()
    for inputs in guess(model):
        inputs = _accepted(model.forward, inputs | known)
        shapes = repr({name: getattr(value, "shape", None) for name, value in inputs.items()})
        if inputs and shapes not in tried:
            tried.add(shapes)
            yield inputs
