"""Any family of transformers at a tiny size, with random weights, and inputs for it."""

import copy
import dataclasses
import functools
import importlib.util
import inspect
import re

import torch
import transformers
from torch_paths import on_torch_paths
from transformers.models.auto import configuration_auto, modeling_auto

WIDTH, HEADS, VOCABULARY, TOKENS, WINDOW = 32, 2, 128, 12, 4
MOST_ELEMENTS = 30_000_000
LAYERS = r"(.*_)?(layers?|depths?|num_blocks)"
# The first pattern that matches a setting's name gives the most that it may be.
SHALLOW = {
    r"(.*_)?vocab_size.*": VOCABULARY,
    r"(.*_)?(n|num)_(.*_)?experts|.*experts_per_tok.*|moe_(top)?_?k|top_k_experts": 2,  # all chosen, so none by a tie
    r"num_queries": 2,  # a detector ranks them, and more would tie
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"(.*_)?sliding_window(_size)?|attention_chunk_size|local_attention|attention_window": WINDOW,
    r"num_kv_shared_layers": 0,
    LAYERS: 2,
}
NARROW = SHALLOW | {
    r"qk_(r|n)ope_head_dim|rotary_dim": WIDTH // HEADS // 2,
    r"mamba_(n|num)_heads": 2 * HEADS,
    r"(.*_)?(head_dim|d_head|dim_head|head_size|d_kv|kv_channels)": WIDTH // HEADS,
    r"(.*_)?heads?": HEADS,
    r"(.*_)?(n_groups|embedding_groups)": 1,
    r"(.*_)?(image_size|img_size)": 64,
    r"(.*_)?(d_state|state_size|chunk_size|num_conv_pos_embeddings)": 8,
    r"max_source_positions|num_filters|base_channels|codebook_(size|dim)|upsample_groups": 32,
    r"(prediction|context)_length|encoder_hash_byte_group_vocab": 32,
    r"(.*_)?(hidden|intermediate|embed|embedding|ffn|mlp|proj|projection|output|emb|conv|model)_(sizes?|dims?)": WIDTH,
    r"(.*_)?(d_model|d_ff|d_inner|d_embed|n_embd|lora_rank|feedforward)|dim|hidden_size_.*": WIDTH,
}
FILLED = dict(NARROW)  # also where the default is None
NARROW[r"index_topk(_blocks)?"] = 4  # not in the others, for the models in which rounding changes the choice
# Settings that no pattern can guess.
BERT = {"model_type": "bert", "vocab_size": VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": HEADS}
BERT |= {"hidden_size": WIDTH, "intermediate_size": WIDTH}
DECODER = BERT | {"is_decoder": True, "add_cross_attention": True}
VIT = BERT | {"model_type": "vit", "image_size": 64}
RESNET = {"model_type": "resnet", "hidden_sizes": [WIDTH] * 4, "depths": [1] * 4, "out_features": ["stage4"]}
SPECIAL = {
    "codegen": {"n_head": 4, "n_embd": 2 * WIDTH},
    "encoder-decoder": {"encoder": BERT, "decoder": DECODER},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": WINDOW},
    "pegasus_x": {"block_size": 4, "num_global_tokens": 2},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": WIDTH},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH, "mamba_d_head": "auto"},
    "gemma4_text": {"global_head_dim": WIDTH},
    "gemma4_unified_text": {"global_head_dim": WIDTH},
    "bridgetower": {"vision_config": {"hidden_size": 64, "num_hidden_layers": 2, "image_size": 64}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "speech-encoder-decoder": {"encoder": BERT | {"model_type": "wav2vec2", "conv_dim": [8] * 7}, "decoder": DECODER},
    "mamba2": {"num_heads": 2 * HEADS},
    "longcat_flash": {"head_dim": WIDTH // HEADS // 2},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "chameleon": {"vocabulary_map": {"<image>": 100}},
    "vision-encoder-decoder": {"encoder": VIT, "decoder": DECODER},
    "vision-text-dual-encoder": {"vision_config": VIT, "text_config": BERT},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"], "index_block_size": 2},
}
for name in ("detr", "conditional_detr", "dab-detr", "deformable_detr", "table-transformer"):
    SPECIAL[name] = {"backbone_config": RESNET}  # theirs needs timm


class NotTiny(Exception):
    """The family cannot be made small by the patterns here."""


def families():
    return sorted(configuration_auto.CONFIG_MAPPING_NAMES)


def model_class(family):
    """The one that generates, if there is one."""
    config_class = transformers.CONFIG_MAPPING[family]
    for task in ("FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_", "FOR_SPEECH_SEQ_2_SEQ_", "FOR_CAUSAL_LM_", ""):
        names = getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").get(family)
        found = names and getattr(transformers, names if isinstance(names, str) else names[0], None)
        if found and getattr(found, "config_class", None) is config_class:
            return found
    source = config_class.__module__.replace(".configuration_", ".modeling_")
    for found in vars(importlib.import_module(source)).values() if importlib.util.find_spec(source) else ():
        if getattr(found, "config_class", None) is config_class and found.forward is not torch.nn.Module.forward:
            return found
    raise NotTiny("no model takes this config alone")


def _layers_to_keep(config):
    """One of each kind, and at least two."""
    kinds = vars(config).get("layer_types") or vars(config).get("layers_block_type") or []
    firsts = {list(kinds).index(kind) for kind in kinds}
    return sorted(firsts) if len(firsts) > 1 else [0, 1], len(kinds) or getattr(config, "num_hidden_layers", None)


def _shrunk(config, limits):
    """The settings in which the tiny config differs from this one."""
    settings, (kept, layers) = {}, _layers_to_keep(config)
    for index, field in enumerate(dataclasses.fields(config)):
        name, value = field.name, vars(config).get(field.name)
        limit = next((most for pattern, most in limits.items() if re.fullmatch(pattern, name)), None)
        is_list = isinstance(value, list | tuple) and len(value) > 0
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_kept_apart(value) | _shrunk(value, limits))
        elif type(value) is int and value >= VOCABULARY and name == "eos_token_id":
            settings[name] = 60
        elif type(value) is int and value >= VOCABULARY and re.search("token_(id|index)|_index$", name):
            settings[name] = VOCABULARY - 1 - index % 60
        elif type(value) is int and limit is not None:
            settings[name] = len(kept) if value == layers and re.fullmatch(LAYERS, name) else min(value, limit)
        elif is_list and len(value) == layers and layers > 4:
            settings[name] = [value[layer] for layer in kept]
        elif is_list and limit is not None and all(type(each) is int for each in value):
            settings[name] = [min(each, limit) for each in value]
        elif value is None and limit is not None and (limits is FILLED or name in ("head_dim", "num_key_value_heads")):
            settings[name] = limit
        elif limits is NARROW and name in ("attention_dropout", "attention_probs_dropout_prob"):
            settings[name] = 0.5  # which must do nothing in evaluation
    if limits is not SHALLOW and "num_key_value_heads" in settings and "kv_lora_rank" not in settings:
        grouped = (vars(config)["num_key_value_heads"] or 0) not in (0, getattr(config, "num_attention_heads", 0))
        settings["num_key_value_heads"] = 1 if grouped else HEADS
    rope = vars(config).get("rope_parameters")
    if limits is not SHALLOW and isinstance(rope, dict) and re.search("vl|omni|glm.*v|glm_|qwen3_5", config.model_type):
        pairs = int(WIDTH // HEADS * rope.get("partial_rotary_factor", 1)) // 2
        if "rope_theta" in rope:
            settings["rope_parameters"] = rope | {"mrope_section": [pairs // 3, pairs // 3, pairs - pairs // 3 * 2]}
    return settings


def _kept_apart(config):
    """What a parent config has changed in this part of it."""
    default = vars(type(config)())
    changed = {name: value for name, value in vars(config).items() if name[0] != "_" and default.get(name) != value}
    if getattr(config, "_out_indices", None):
        changed["out_indices"] = config._out_indices if hasattr(config, "depths") else [2]
    return changed


def tiny_configs(family):
    """Makers of configs to try in turn: the later ones for families that the earlier ones do not suit."""
    kind, special = transformers.CONFIG_MAPPING[family], SPECIAL.get(family, {})

    def made(limits):
        shrunk = {} if kind.has_no_defaults_at_init else _shrunk(kind(), limits)
        return kind(**shrunk | copy.deepcopy(special))

    return [functools.partial(made, limits) for limits in (NARROW, FILLED, SHALLOW)]


def built(kind, config, attention):
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32)
    return on_torch_paths(model).eval()


def stock_model(kind, config, attention="eager"):
    """Its weights are large enough for a wrong mask to show, and exact in float16."""
    with torch.device("meta"):
        spec = built(kind, config, attention)
    if sum(each.numel() for each in (*spec.parameters(), *spec.buffers())) > MOST_ELEMENTS:
        raise NotTiny("too many weights")
    model = built(kind, config, attention)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and weight.is_floating_point():
                weight.normal_(0, max(1, weight[0].numel()) ** -0.5)
            elif weight.is_floating_point() and not name.endswith("bias") and (weight.abs() < 0.11).all():
                weight.fill_(0.5)  # gates and layer scales, which begin shut
            weight.copy_(weight.half())
    return model


def shown(padding, length=TOKENS):
    """Which tokens of a batch of two are not padding."""
    mask = torch.ones(2, length, dtype=torch.long)
    if padding != "none":
        mask[1, slice(length // 3) if padding == "left" else slice(-(length // 3), None)] = 0
    return mask


def _setting(config, names, default):
    parts = [getattr(config, name, None) for name in config.sub_configs if re.search("vision|audio|encoder", name)]
    found = (getattr(part, name, None) for part in (*parts, config) for name in names.split())
    value = next((each for each in found if each), default)
    return value[0] if isinstance(value, list | tuple) else value


def inputs_to_try(model):
    """Functions from the kind of padding to a call's arguments, the fullest first."""
    config, taken = model.config, inspect.signature(model.forward).parameters
    random = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=random).half().float()

    side, patch = min(_setting(config, "image_size img_size", 64), 384), _setting(config, "patch_size", 16)
    colours, bins = _setting(config, "num_channels", 3), _setting(config, "num_mel_bins feature_size", 80)
    frames, tokens = _setting(config, "num_frames", 2), torch.randint(10, 60, (2, TOKENS), generator=random)
    patches = normal(32, 3 * _setting(config, "temporal_patch_size", 1) * patch**2)
    grid, ones = torch.tensor([[1, 4, 4]] * 2), shown("none", 16)
    tokens[:, 7] = 60  # some models pool at the largest token, or at the end of the text: that is never padding
    text = {"input_ids": tokens}
    others = [
        {"bbox": torch.zeros(2, TOKENS, 4, dtype=torch.long)},
        {"pixel_values": normal(2, colours, side, side)},
        {"pixel_values": normal(2, min(frames, 32), colours, min(side, 64), min(side, 64))},
        {"pixel_values_videos": normal(2, 2, colours, min(side, 64), min(side, 64))},
        {"pixel_values": normal(2, 2, colours, 64, 64)},
        {"input_values": normal(2, 4000)},
        {"input_values": normal(2, 1, 4000)},
        {"input_values": normal(2, min(_setting(config, "max_length", 64), 1024), bins)},
        {"input_features": normal(2, bins, 64)},
        {"input_features": normal(2, 64, _setting(config, "feature_projection_input_dim", bins))},
        {"hidden_states": patches, "grid_thw": grid},
        {"pixel_values": patches, "grid_thw": grid},
        {"past_values": normal(2, min(_setting(config, "context_length", 32), 512), 1)},
        {"query_embeds": normal(2, TOKENS, WIDTH), "encoder_hidden_states": normal(2, 5, WIDTH)},
        {"input_features": normal(2, bins, 64), "input_features_mask": shown("none", 64)},
        {"pixel_values": normal(2, 16, 3 * patch**2), "spatial_shapes": grid[:, 1:], "pixel_attention_mask": ones},
        {"flattened_patches": normal(2, TOKENS, 2 + _setting(config, "patch_embed_hidden_size", 0)).abs()},
        {"inputs_embeds": normal(2, TOKENS, WIDTH)},
        {"hidden_states": normal(2, TOKENS, WIDTH)},
    ]
    others = [each for each in others if each.keys() <= taken.keys()]
    choices = [*(text | each for each in others if "inputs_embeds" not in each), text] if "input_ids" in taken else []

    def arguments(given, masked):
        def padded(padding):
            first, more = next(iter(given.values())), {}
            if masked:
                more["attention_mask"] = shown(padding, first.shape[masked])
            if "decoder_input_ids" in taken:
                more["decoder_input_ids"] = tokens.flip(1)
                if "decoder_attention_mask" in taken:
                    more["decoder_attention_mask"] = shown(padding)
            return given | more

        return padded

    for given in choices + others:
        if "attention_mask" in taken and next(iter(given.values())).ndim < 4:
            yield arguments(given, 1)
            yield arguments(given, -1)
        yield arguments(given, 0)
