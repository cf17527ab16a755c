"""Eight models of the size that people ship, with random weights: FP16 within, and float32 inputs and outputs."""

import warnings

from tests.plans import bounds


def _batch(most, *rest):
    return bounds([1, *rest], [max(most // 4, 2), *rest], [most, *rest])


def _tokens(opt, most):
    return dict.fromkeys(("input_ids", "attention_mask"), bounds([1, 1], opt, most))


PROFILES = {
    "bert": _tokens([8, 128], [32, 512]),
    "resnet": {"x": _batch(32, 3, 224, 224)},
    "vit": {"x": _batch(16, 3, 224, 224)},
    "convnext": {"x": _batch(32, 3, 224, 224)},
    "gpt2": _tokens([1, 256], [4, 1024]),
    "whisper": {"x": _batch(4, 80, 3000)},
    "upscaler": {"x": bounds([1, 3, 64, 64], [1, 3, 360, 640], [1, 3, 720, 1280])},
    "segformer": {"x": _batch(4, 3, 512, 512)},
}


def _model(name):
    import transformers as hf
    from torch import nn

    if name == "bert":
        return hf.BertModel(hf.BertConfig(attn_implementation="eager"), add_pooling_layer=False)
    if name == "resnet":
        return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    if name == "vit":
        return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000, attn_implementation="eager"))
    if name == "convnext":
        return hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.1))
    if name == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, attn_implementation="eager"))
    if name == "whisper":
        sizes = {"d_model": 768, "encoder_layers": 12, "encoder_attention_heads": 12, "encoder_ffn_dim": 3072}
        return hf.models.whisper.modeling_whisper.WhisperEncoder(hf.WhisperConfig(attn_implementation="eager", **sizes))
    if name == "segformer":
        sizes = {"hidden_sizes": [64, 128, 320, 512], "depths": [3, 4, 6, 3], "decoder_hidden_size": 768}
        return hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=150, **sizes))
    # It has the layers of Real-ESRGAN's compact model.
    body = [layer for width in (3, *[64] * 16) for layer in (nn.Conv2d(width, 64, 3, padding=1), nn.PReLU(64))]
    for layer in body[::2]:
        nn.init.kaiming_normal_(layer.weight, 0.25)
    return nn.Sequential(*body, nn.Conv2d(64, 12, 3, padding=1), nn.PixelShuffle(2))


def export(name, path):
    import torch

    class Half(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model.half()

        def forward(self, first, mask=None):
            result = self.model(first.half()) if mask is None else self.model(first, attention_mask=mask)
            return (result if torch.is_tensor(result) else result[0]).float()

    torch.manual_seed(0)
    profile = PROFILES[name]
    model = _model(name)
    if "x" in profile:
        example = [torch.randn(profile["x"].min)]
        axes = {2: "height", 3: "width"} if name == "upscaler" else {0: "batch"}
    else:
        example = [torch.randint(1000, (2, 8)), torch.tensor([[1] * 8, [1] * 5 + [0] * 3])]
        axes = {0: "batch", 1: "tokens"}
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if name == "resnet":  # Its norms get the statistics of its own activations, as they have after training.
            for block in (block for stage in model.resnet.encoder.stages for block in stage.layers):
                block.layer[-1].normalization.weight *= 0.2
            for module in model.modules():
                module.momentum = 1.0
            model(torch.randn(4, 3, 224, 224))
        names = {"input_names": list(profile), "output_names": ["y"], "dynamic_axes": dict.fromkeys(profile, axes)}
        torch.onnx.export(Half(model).eval(), tuple(example), path, dynamo=False, opset_version=17, **names)
