"""Architectures from timm, torchvision, transformers and torch.nn, and their export to ONNX.

Most have random weights at a small size, set so that activations stay near 1 as they do after training. Those in
TRAINED are fetched from Hugging Face. Each library is imported only for its own models.
"""

import contextlib
import io
import logging
import warnings
from dataclasses import dataclass

import torch
from torch import nn

from benchmarks import conditioned
from tests.plans import bounds

# Each dimension's min, opt and max. An input's shape names them.
DIMENSIONS = {
    "batch": (1, 2, 4),
    "tokens": (1, 24, 48),
    "target": (1, 6, 12),
    "past": (1, 15, 31),
    "total": (2, 16, 32),
    "points": (1, 5, 16),
    "frames": (4, 40, 100),
    "samples": (256, 512, 640),
    "height": (64, 160, 256),
    "width": (64, 160, 256),
}


@dataclass(frozen=True)
class Input:
    shape: tuple
    kind: str = "normal"
    """A key of KINDS."""


def _half_padded(shape, _):
    mask = torch.ones(shape, dtype=torch.int64)
    mask[-1, shape[1] // 2 :] = 0
    return mask


# What production sends, from a shape and a generator.
KINDS = {
    "normal": lambda shape, rng: torch.randn(shape, generator=rng),
    "mask": _half_padded,
    "padding": lambda shape, rng: _half_padded(shape, rng) == 0,
    "ids": lambda shape, rng: torch.randint(5, 900, shape, generator=rng),
    "timestep": lambda shape, rng: torch.rand(shape, generator=rng) * 1000,
    "fraction": lambda shape, rng: torch.rand(shape, generator=rng),
    "pixels": lambda shape, rng: torch.rand(shape, generator=rng) * 255,
    "labels": lambda shape, rng: torch.randint(-1, 4, shape, generator=rng).float(),
    "one": lambda shape, _: torch.ones(shape),
    "size": lambda shape, rng: torch.randint(100, 300, shape, generator=rng),
    "float size": lambda shape, rng: torch.randint(100, 300, shape, generator=rng).float(),
    "rate": lambda shape, _: torch.full(shape, 16000),
}
_HALVED = ("normal", "pixels", "labels", "one")
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Net(nn.Module):
    """A model with plain tensors in and out."""

    def __init__(self, model, call, inputs, outputs):
        super().__init__()
        self.model, self.call, self.inputs, self.outputs = model, call, inputs, outputs

    def forward(self, *tensors):
        return self.call(self.model, *tensors)

    def example(self, seed=0, batch=None):
        """What production would send at the profile's opt: the last row of a mask is half padding."""
        generator, tensors = torch.Generator().manual_seed(seed), {}
        for name, spec in self.inputs.items():
            shape = [(batch if size == "batch" else None) or DIMENSIONS.get(size, (0, size))[1] for size in spec.shape]
            tensors[name] = KINDS[spec.kind](shape, generator)
        return tensors

    def profile(self):
        def at(spec, corner):
            return [DIMENSIONS[size][corner] if size in DIMENSIONS else size for size in spec.shape]

        return {name: bounds(*(at(spec, corner) for corner in range(3))) for name, spec in self.inputs.items()}


def _image(side):
    return {"image": Input(("batch", 3, side, side))}


_TEXT = {"input_ids": Input(("batch", "tokens"), "ids"), "attention_mask": Input(("batch", "tokens"), "mask")}


def _torchvision(name, side=96, **options):
    import torchvision

    model = torchvision.models.get_model(name, weights=None, **options)
    return Net(model, lambda model, x: out["out"] if isinstance(out := model(x), dict) else out, _image(side), ["y"])


def _of_any_size(net):
    net.inputs = {"image": Input(("batch", 3, "height", "width"))}
    return net


def _timm(name, side=96, **options):
    import timm

    return Net(timm.create_model(name, **options), lambda model, x: model(x), _image(side), ["logits"])


def _transformers(kind, name="AutoModel", **settings):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **settings)
    return getattr(transformers, name).from_config(config, attn_implementation="eager")


def _pretrained(name, kind="AutoModel"):
    import transformers

    return getattr(transformers, kind).from_pretrained(name, attn_implementation="eager")


_SMALL = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 512}
_SMALL_TEXT = {**_SMALL, "vocab_size": 1000}


def _encoder(model):
    return Net(model, lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0], _TEXT, ["hidden"])


def _t5():
    sizes = {"d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 2, "num_heads": 4, "vocab_size": 1000}
    model = _transformers("t5", "AutoModelForSeq2SeqLM", **sizes)

    def call(model, ids, mask, target):
        return model(input_ids=ids, attention_mask=mask, decoder_input_ids=target, use_cache=False).logits

    return Net(model, call, {**_TEXT, "decoder_input_ids": Input(("batch", "target"), "ids")}, ["logits"])


def _decoder(kind, heads, **settings):
    """One step of generation, with a cache."""
    import transformers

    model = _transformers(kind, "AutoModelForCausalLM", **{**_SMALL_TEXT, "num_hidden_layers": 2}, **settings)
    names = [f"{part}_{layer}" for layer in range(2) for part in ("key", "value")]

    def call(model, ids, mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        positions = mask.sum(1, keepdim=True) - 1
        logits = model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    inputs = {"input_ids": Input(("batch", 1), "ids"), "attention_mask": Input(("batch", "total"), "mask")}
    inputs |= {f"past_{name}": Input(("batch", heads, "past", 32)) for name in names}
    return Net(model, call, inputs, ["logits", *(f"present_{name}" for name in names)])


def _whisper():
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 512))}  # fmt: skip
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    model = _transformers(
        "whisper",
        "AutoModelForSpeechSeq2Seq",
        d_model=128,
        vocab_size=1000,
        max_source_positions=100,
        **sizes,
        **tokens,
    )
    inputs = {"features": Input(("batch", 80, 200)), "decoder_input_ids": Input(("batch", "target"), "ids")}

    def call(model, x, ids):
        return model(x, decoder_input_ids=ids, decoder_attention_mask=torch.ones_like(ids), use_cache=False).logits

    return Net(model, call, inputs, ["logits"])


def _wav2vec2():
    model = _transformers("wav2vec2", "AutoModelForCTC", **_SMALL, conv_dim=[64] * 7, num_conv_pos_embeddings=16)
    return Net(model, lambda model, x: model(x).logits, {"audio": Input(("batch", 8000))}, ["logits"])


def _detector():
    """YOLOS, with the top 20 of its boxes chosen in the graph."""
    model = _transformers("yolos", "AutoModelForObjectDetection", **_SMALL, image_size=[96, 96], num_labels=10)

    def call(model, x):
        found = model(x)
        best, labels = found.logits.sigmoid().max(-1)
        scores, order = best.topk(20)
        return found.pred_boxes.gather(1, order[..., None].expand(-1, -1, 4)) * 96, scores, labels.gather(1, order)

    return Net(model, call, _image(96), ["boxes", "scores", "labels"])


class _Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(8, after), nn.SiLU(), nn.Conv2d(after, after, 3, padding=1))
        self.time, self.skip = nn.Linear(128, after), nn.Conv2d(before, after, 1)

    def forward(self, x, time):
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class _UNet(nn.Module):
    """As in diffusion and flow-matching models, from torch.nn's layers. The timestep's sines are float32."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU())
        self.start, self.end = nn.Conv2d(4, 64, 3, padding=1), nn.Conv2d(64, 4, 3, padding=1)
        self.blocks = nn.ModuleList(_Block(*sizes) for sizes in ((64, 64), (64, 256), (256, 256), (320, 64)))

    def forward(self, x, timestep):
        time = self.embed(conditioned.sines(timestep, 32).to(x.dtype))
        top = self.blocks[0](self.start(x), time)
        low = self.blocks[2](self.blocks[1](top[:, :, ::2, ::2], time), time)
        return self.end(self.blocks[3](torch.cat([top, nn.functional.interpolate(low, scale_factor=2)], 1), time))


def _unet():
    inputs = {"latent": Input(("batch", 4, 16, 16)), "timestep": Input(("batch",), "timestep")}
    return _plain(_UNet(), ["noise"], **inputs)


def _plain(model, outputs, **inputs):
    return Net(model, lambda model, *tensors: model(*tensors), inputs, outputs)


def _sam():
    return _plain(
        conditioned.PromptDecoder(),
        ["masks", "iou_predictions", "low_res_masks"],
        image_embeddings=Input((1, 32, 16, 16)),
        point_coords=Input((1, "points", 2), "pixels"),
        point_labels=Input((1, "points"), "labels"),
        mask_input=Input((1, 1, 64, 64)),
        has_mask_input=Input((1,), "one"),
        orig_im_size=Input((2,), "float size"),
    )


def _voice():
    inputs = {"input": Input(("batch", "samples")), "state": Input(("batch", 64)), "sr": Input((), "rate")}
    return _plain(conditioned.VoiceDetector(), ["output", "stateN"], **inputs)


def _detr():
    inputs = {"images": Input(("batch", 3, 96, 96)), "orig_target_sizes": Input(("batch", 2), "size")}
    return _plain(conditioned.SetDetector(), ["labels", "boxes", "scores"], **inputs)


def _flow():
    return _plain(
        conditioned.FlowEstimator(),
        ["v"],
        x=Input(("batch", "frames", 20)),
        t=Input(("batch",), "fraction"),
        padding_mask=Input(("batch", "frames"), "padding"),
        guidance_scale=Input((1,), "one"),
    )


def _recurrent(kind):
    model = nn.ModuleList([kind(40, 64, 2, batch_first=True, bidirectional=True), nn.Linear(128, 30)])
    return Net(model, lambda model, x: model[1](model[0](x)[0]), {"features": Input(("batch", 50, 40))}, ["logits"])


RANDOM = {
    "resnet18": lambda: _torchvision("resnet18"),
    "mobilenet_v3": lambda: _torchvision("mobilenet_v3_small"),
    "shufflenet_v2": lambda: _torchvision("shufflenet_v2_x0_5"),
    "regnet_y": lambda: _torchvision("regnet_y_400mf"),
    "squeezenet": lambda: _torchvision("squeezenet1_1"),
    "lraspp": lambda: _torchvision("lraspp_mobilenet_v3_large", weights_backbone=None, num_classes=4),
    "efficientnet": lambda: _timm("efficientnet_b0"),
    "convnext": lambda: _timm("convnext_atto"),
    "vit": lambda: _timm("vit_tiny_patch16_224", img_size=96, depth=6),
    "swin": lambda: _timm("swin_tiny_patch4_window7_224", 56, img_size=56, depths=(2, 2), num_heads=(3, 6)),
    "mlp_mixer": lambda: _timm("mixer_s16_224", img_size=96),
    "bert": lambda: _encoder(_transformers("bert", **_SMALL_TEXT)),
    "mpnet": lambda: _encoder(_transformers("mpnet", **_SMALL_TEXT)),
    "t5": _t5,
    "gpt2": lambda: _decoder("gpt2", 4),
    "llama": lambda: _decoder("llama", 2, num_key_value_heads=2),
    "whisper": _whisper,
    "wav2vec2": _wav2vec2,
    "yolos": _detector,
    "unet": _unet,
    "lstm": lambda: _recurrent(nn.LSTM),
    "gru": lambda: _recurrent(nn.GRU),
    "sam": _sam,
    "voice": _voice,
    "detr": _detr,
    "flow": _flow,
    "pyramid": lambda: _of_any_size(_plain(conditioned.Pyramid(), ["features"])),
}
TRAINED = {
    "trained_resnet18": lambda: _timm("resnet18.a1_in1k", 160, pretrained=True),
    "trained_minilm": lambda: _encoder(_pretrained("sentence-transformers/all-MiniLM-L6-v2")),
    "trained_t5_small": lambda: _encoder(_pretrained("google-t5/t5-small", "T5EncoderModel")),
}
# Exported only when asked for by name.
OTHERS = {"mobilenet_v3_any_size": lambda: _of_any_size(RANDOM["mobilenet_v3"]())}


def make(name):
    torch.manual_seed(0)
    return TRAINED[name]().eval() if name in TRAINED else _like_trained((RANDOM | OTHERS)[name]())


@torch.no_grad()
def _like_trained(net):
    """Fresh models have zero biases, branches that are switched off, and norms that have seen no data."""
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            module.weight.uniform_(0.3, 0.9)
            module.bias.normal_(0.5, 0.3)
        elif isinstance(module, nn.Linear | nn.Conv2d) and "t5" not in type(net.model).__module__:
            module.weight.normal_(0, module.weight[0].numel() ** -0.5)
            if module.bias is not None:
                module.bias.normal_(0, 0.1)
    for name, parameter in net.named_parameters():
        if name.endswith("gamma"):
            parameter.uniform_(0.1, 0.4)
        elif name.endswith("detection_tokens"):
            parameter.normal_()
    if norms := [module for module in net.eval().modules() if isinstance(module, nn.BatchNorm2d)]:
        for module in norms:
            module.train()
        # Images of several brightnesses and contrasts, so that what tells them apart is not just noise.
        images = net.example(batch=32)["image"]
        net(images * torch.rand(32, 1, 1, 1).mul(2) + torch.randn(32, 3, 1, 1))
    return net.eval()


def with_float32_edges(net, precision):
    """As `trtexec --fp16` would make it. Timesteps and other plain numbers stay float32."""
    dtype, call = HALVES[precision], net.call

    def wrapped(model, *tensors):
        kinds = (spec.kind for spec in net.inputs.values())
        found = call(model, *(value.to(dtype) if kind in _HALVED else value for value, kind in zip(tensors, kinds, strict=True)))  # fmt: skip
        return [value.float() if value.is_floating_point() else value for value in ([found] if torch.is_tensor(found) else found)]  # fmt: skip

    return Net(net.model.to(dtype), wrapped, net.inputs, net.outputs).eval()


def export(net, path, exporter, precision):
    """`exporter` is "script" or "dynamo". FP16 is the model after `.half()`, as most people make it."""
    example = net.example()
    if precision == "fp16":
        net = net.half()
        example = {name: value.half() if net.inputs[name].kind in _HALVED else value for name, value in example.items()}
    axes = {name: {axis: size for axis, size in enumerate(spec.shape) if size in DIMENSIONS} for name, spec in net.inputs.items()}  # fmt: skip
    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(dict.fromkeys(row, torch.export.Dim.DYNAMIC) for row in axes.values()),)}
        options |= {"external_data": False, "opset_version": 18}
    else:
        named = {name: {axis: size.replace("total", "past + 1") for axis, size in row.items()} for name, row in axes.items()}  # fmt: skip
        options = {"dynamic_axes": named, "opset_version": 17}
    logging.disable(logging.WARNING)
    with torch.no_grad(), warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        names = {"input_names": list(example), "output_names": net.outputs}
        torch.onnx.export(net, tuple(example.values()), path, dynamo=exporter == "dynamo", **names, **options)
    return {name: value.numpy() for name, value in example.items()}
