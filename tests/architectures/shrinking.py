"""Makes a config small, by the names of its fields. Each step edits one level of it in place."""

import copy
import functools
import re

WIDTH, DEPTH, VOCABULARY = 256, 4, 1024  # a square matrix has 256 KiB, and an embedding 1 MiB

HEADS = r"(.*_)?(n_?heads?|(num|attention|attn)_(.*_)?heads|dit_heads)"
SHARED_HEADS = r".*(key_value|kv)_(attention_)?heads|num_query_groups"
HEAD_WIDTH = r"(attention_|swa_|cross_attention_)?head_dim|d_kv|d_head|kv_channels"
LAYERS = (
    r"(.*_)?(n_?layers?|num_(.*_)?layers|(en|de)coder_layers|depth|num_(visual|text)_blocks)|layers"
)
LAYER_NUMBERS = r".*(_indexes|_indices|_idxs?|_layers?|layers?_ids?)"
# The first pattern that a field matches gives its most.
WIDTHS = {
    r".*(head_dim|per_head|per_layer_input|freq.*|pos.*emb.*|max_.*)": None,
    r"num_filters": 8,
    r"(decoder_)?base_(dim|channels)|ch|channels|(en|de)coder_channels": 32,
    r".*lora_rank|.*(moe|expert).*(size|dim)": WIDTH // 2,
    r".*(intermediate|ffn|ff_|mlp|feed_?forward).*(size|dim|mlp)|d_ff|[dn]_inner|dff": 2 * WIDTH,
    r".*(hidden|embed|embedding|embeddings|proj|projection|output|projector)_size": WIDTH,
    r"(.*_)?(dim|dim2|dim_t5|d_model|n_embd|d_embed|width)|(caption|model|mid)_channels": WIDTH,
    r"upsample_groups|upsample_initial_channel|hidden_channels": WIDTH,
}
COUNTS = {
    r".*(num|n)_(.*_)?experts": 8,
    r".*(experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts)|top_k": 2,
    r"n_groups?|topk_group": 1,
    r"num_queries|mamba_chunk_size": 32,
    r".*vocab_size.*": VOCABULARY,
}
# Some defaults leave these out, although the model needs them.
UNSET = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1}
PERIODS = {r"first_k_dense_replace|.*_layer_offset": 1, r".*_layer_period|num_kv_shared_layers": 2}


def _numbers(fields, pattern):
    names = (name for name, value in fields.items() if type(value) is int)
    return [name for name in names if re.fullmatch(pattern, str(name))]


def _lists(fields, pattern):
    return [
        name
        for name, value in fields.items()
        if isinstance(value, list | tuple)
        and {type(each) for each in value} == {int}
        and re.fullmatch(pattern, str(name))
    ]


def _cap(fields, caps):
    for name in _numbers(fields, r"\D.*"):
        most = next((most for pattern, most in caps.items() if re.fullmatch(pattern, name)), None)
        fields[name] = min(fields[name], most or fields[name])


def fewer(fields):
    """Experts and tokens."""
    _cap(fields, COUNTS)
    fields |= {name: value for name, value in UNSET.items() if fields.get(name, value) is None}
    special = r".*(token_id|token_index|_token|pad_id|padding_idx|pad_index)"
    for name in _numbers(fields, special):
        fields[name] = _token(fields[name])
    for name in _lists(fields, special + "s?"):
        fields[name] = [_token(each) for each in fields[name]]


def _token(number):
    """Neighbours stay distinct, and above the tokens of a prompt."""
    return number if number < VOCABULARY else VOCABULARY // 2 + number % (VOCABULARY // 2 - 3)


def narrower(fields):
    """A head of 128 or more keeps its width, since rotary sections must add up to that."""
    heads = [name for name in _numbers(fields, HEADS) if fields[name] > 1]
    own = [name for name in heads if not re.fullmatch(SHARED_HEADS, name)]
    widths = _numbers(fields, "hidden_size|d_model|dim|n_embd")
    if own and "block_out_channels" not in fields:  # a UNet's heads divide each of its widths
        given = [fields[name] for name in _numbers(fields, HEAD_WIDTH)]
        head = next(iter(given + [fields[name] // fields[own[0]] for name in widths]), 64)
        count, former = 2 if head % 128 == 0 else 4, {fields[name] for name in own}
        for name in heads:
            fields[name] = count if fields[name] in former else count // 2
        if count == 4 and "qk_rope_head_dim" not in fields:
            fields |= dict.fromkeys(_numbers(fields, HEAD_WIDTH), 64)
    _cap(fields, WIDTHS)
    if own and _numbers(fields, "hidden_size"):
        derived = {"num_key_value_heads": fields[own[0]], "head_dim": WIDTH // fields[own[0]]}
        fields |= {name: value for name, value in derived.items() if fields.get(name, 0) is None}
    if "mamba_d_head" in fields:
        fields["mamba_d_head"] = "auto"
    for name in _lists(fields, r".*(block_out|stage)_channels|channels|conv_dim"):
        scale = max(1, max(fields[name]) // 128)
        fields[name] = [min(each, max(32, each // scale // 32 * 32)) for each in fields[name]]


def shallower(fields):
    """Keeps a layer of each kind."""
    for name in _lists(fields, r".*(depths|layers_per_block|num_blocks|block_repeats)"):
        fields[name] = [min(each, 2) for each in fields[name]]
    if "depths" in fields:
        return
    _cap(fields, PERIODS)
    depths = {name: fields[name] for name in _numbers(fields, LAYERS) if fields[name] > DEPTH}
    for former in dict.fromkeys(depths.values()):
        tables = {
            name: value
            for name, value in fields.items()
            if isinstance(value, list | tuple) and len(value) == former
        }
        kinds = [repr([table[layer] for table in tables.values()]) for layer in range(former)]
        firsts = sorted({kinds.index(kind) for kind in kinds})
        kept = sorted(list(dict.fromkeys(firsts + list(range(DEPTH))))[:DEPTH])
        fields |= {name: [table[layer] for layer in kept] for name, table in tables.items()}
        fields |= {name: DEPTH for name, depth in depths.items() if depth == former}
        for name in set(_lists(fields, LAYER_NUMBERS)) - set(tables):
            if max(fields[name]) >= DEPTH:
                fields[name] = sorted({each * DEPTH // former for each in fields[name]})
        if special := fields.get("per_layer_config"):
            special = {int(layer): value for layer, value in special.items()}
            fields["per_layer_config"] = {
                place: special[layer] for place, layer in enumerate(kept) if layer in special
            }
        for derived in ("stage_names", "out_features"):
            fields.pop(derived, None)


def coarser(fields):
    """Smaller images."""
    if _numbers(fields, "image_size") and "depths" not in fields:
        patch = fields["patch_size"] if _numbers(fields, "patch_size") else 16
        fields["image_size"] = min(fields["image_size"], 8 * patch)


# A step can break what ties one field to another, so fewer and fewer are tried.
RECIPES = (
    (fewer, narrower, shallower, coarser),
    (fewer, narrower, shallower),
    (fewer, narrower, coarser),
    (fewer, shallower),
    (narrower, shallower),
    (),
)


def _apply(step, fields):
    for value in fields.values():
        if isinstance(value, dict):
            _apply(step, value)
    step(fields)


def shrunk(defaults, overrides):
    """The distinct results of the recipes."""
    results = []
    for recipe in RECIPES:
        fields = copy.deepcopy(defaults)
        for step in recipe:
            _apply(step, fields)
        for path, value in overrides.items():
            *parts, name = path.split(".")
            functools.reduce(dict.get, parts, fields)[name] = value
        if fields not in results:
            results.append(fields)
    return results
