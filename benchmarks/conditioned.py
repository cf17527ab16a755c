"""Small models from torch.nn with the inputs that their well-known kinds take: prompts, flags, sizes and timesteps."""

import math

import torch
from torch import nn
from torch.nn import functional


def sines(values, count):
    angles = values.float()[..., None] * torch.exp(torch.arange(count) * (-math.log(1e4) / count))
    return torch.cat([angles.sin(), angles.cos()], -1)


class Attention(nn.Module):
    """`hidden` is true at the keys that are not attended to."""

    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm = nn.LayerNorm(width)

    def forward(self, x, other, hidden=None):
        scores = self.query(x) @ self.key(other).transpose(1, 2) * x.new_tensor(self.out.in_features**-0.5)
        scores = scores if hidden is None else scores.masked_fill(hidden[:, None], -1000)
        return self.norm(x + self.out(scores.softmax(-1) @ self.value(other)))


class PromptDecoder(nn.Module):
    """Like SAM's. A point's label is -1 for padding or 0 to 3, and `mask_input` holds the logits of an earlier mask."""

    def __init__(self):
        super().__init__()
        self.kinds, self.place = nn.Parameter(torch.randn(7, 32)), nn.Linear(2, 16, bias=False)
        self.earlier, self.up = nn.Conv2d(1, 32, 4, 4), nn.ConvTranspose2d(32, 32, 2, 2)
        self.to_image, self.to_points, self.quality = Attention(32), Attention(32), nn.Linear(32, 1)

    def forward(self, image, coords, labels, mask_input, has_mask_input, size):
        angles, labels = self.place((coords + 0.5) / 128 - 1) * math.pi, labels[..., None]
        points = torch.cat([angles.sin(), angles.cos()], -1) * (labels != -1)
        for label in range(-1, 4):
            points = points + self.kinds[label + 1] * (labels == label)
        image = image + has_mask_input * self.earlier(mask_input) + (1 - has_mask_input) * self.kinds[5, :, None, None]
        pixels = image.flatten(2).transpose(1, 2)
        tokens = self.to_image(torch.cat([self.kinds[None, 6:], points], 1), pixels)
        image = self.up(self.to_points(pixels, tokens).transpose(1, 2).reshape(image.shape))
        low = (image * tokens[:, 0, :, None, None]).mean(1, keepdim=True)
        height, width = size.to(torch.int64).unbind()
        if torch.compiler.is_exporting():
            height, width = height.item(), width.item()
            torch._check(height > 1), torch._check(width > 1)
        return functional.interpolate(low, (height, width), mode="bilinear"), self.quality(tokens[:, 0]), low


def _listen(audio, window):
    return functional.conv1d(audio[:, None], window, stride=64).abs().mean(2)


def _by_rate(audio, sr, wide, narrow):
    return _listen(audio, wide) if bool(sr == 16000) else _listen(audio, narrow)


class VoiceDetector(nn.Module):
    """Like Silero's, with a branch for each sample rate."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow = (nn.Parameter(torch.randn(64, 1, size) * size**-0.5) for size in (256, 128))
        self.mix, self.keep, self.speech = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 1)

    def forward(self, audio, state, sr):
        if torch.compiler.is_exporting():
            branches = (lambda x: _listen(x, self.wide), lambda x: _listen(x, self.narrow))
            heard = torch.cond(sr == 16000, *branches, (audio,))
        else:  # Tracing would keep one branch.
            heard = torch.jit.script(_by_rate)(audio, sr, self.wide, self.narrow)
        state = torch.tanh(self.mix(heard) + self.keep(state))
        return self.speech(state).sigmoid(), state


class SetDetector(nn.Module):
    """Like RT-DETR, which picks its best boxes in the graph and scales them to each image's own size."""

    def __init__(self):
        super().__init__()
        self.patches, self.queries = nn.Conv2d(3, 64, 16, 16), nn.Parameter(torch.randn(1, 30, 64))
        self.encoder, self.decoder = Attention(64), Attention(64)
        self.classes, self.boxes = nn.Linear(64, 10), nn.Linear(64, 4)

    def forward(self, images, sizes):
        pixels = self.patches(images).flatten(2).transpose(1, 2)
        found = self.decoder(self.queries.expand(images.shape[0], -1, -1), self.encoder(pixels, pixels))
        scores, order = self.classes(found).sigmoid().flatten(1).topk(20)
        boxes = self.boxes(found).sigmoid() * sizes.repeat(1, 2)[:, None]
        return order % 10, boxes.gather(1, (order // 10)[..., None].expand(-1, -1, 4)), scores


class FlowEstimator(nn.Module):
    """One step of a flow-matching speech model, whose mask is true on padding."""

    def __init__(self):
        super().__init__()
        self.time, self.guidance = nn.Linear(64, 64), nn.Linear(64, 64)
        self.start, self.end, self.local = nn.Linear(20, 64), nn.Linear(64, 20), nn.Conv1d(64, 64, 3, padding=1)
        self.layers = nn.ModuleList(Attention(64) for _ in range(2))

    def forward(self, x, t, padding_mask, guidance_scale):
        steer = self.time(sines(t * 1000, 32).to(x.dtype)) + self.guidance(sines(guidance_scale, 32).to(x.dtype))
        hidden = self.start(x) + steer[:, None]
        for layer in self.layers:
            hidden = layer(hidden, hidden, padding_mask)
        local = self.local(hidden.masked_fill(padding_mask[..., None], 0).transpose(1, 2)).transpose(1, 2)
        return self.end(hidden + functional.silu(local))


class Pyramid(nn.Module):
    """A detector's neck, whose upsampled maps meet those from before five strides of 2."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(16 if level else 3, 16, 3, 2, 1) for level in range(5))
        self.merge = nn.ModuleList(nn.Conv2d(32, 16, 1) for _ in range(2))

    def forward(self, x):
        maps = [x := functional.silu(2 * layer(x)) for layer in self.down]
        for layer, earlier in zip(self.merge, (maps[3], maps[2]), strict=True):
            x = layer(torch.cat([earlier, functional.interpolate(x, scale_factor=2)], 1))
        return x
