"""A small decoder, and right ways to compute it in pieces. Each test plants its own fault."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEAD, WORDS = 64, 16, 50


class Rotary(nn.Module):
    base, adjacent = 100.0, False

    def forward(self, x, positions):
        angles = positions[:, None] * self.base ** (-torch.arange(0, HEAD, 2) / HEAD)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = (x[..., ::2], x[..., 1::2]) if self.adjacent else x.chunk(2, -1)
        turned = [a * cos - b * sin, b * cos + a * sin]
        return torch.stack(turned, -1).flatten(-2) if self.adjacent else torch.cat(turned, -1)


class NoCache(nn.Module):
    """A cache gives the keys, the values and the position of each, or -1 for a cell that is empty."""

    def forward(self, k, v, positions):
        return k, v, positions


class Growing(nn.Module):
    def forward(self, k, v, positions):
        if positions[0]:
            k, v = torch.cat([self.keys, k], 2), torch.cat([self.values, v], 2)
        self.keys, self.values = k, v
        return k, v, torch.arange(k.shape[2])


class Ring(nn.Module):
    """With more cells than tokens, it is a padded cache."""

    def __init__(self, cells):
        super().__init__()
        self.cells = cells

    def slots(self, positions):
        return positions % self.cells

    def forward(self, k, v, positions):
        if not positions[0]:
            self.keys, self.values = (k.new_zeros(*k.shape[:2], self.cells, HEAD) for _ in range(2))
            self.held = torch.full((self.cells,), -1)
        slots = self.slots(positions)
        self.keys[:, :, slots], self.values[:, :, slots], self.held[slots] = k, v, positions
        return self.keys, self.values, self.held.clone()


class Paged(Ring):
    def __init__(self, pages=(5, 1, 6, 3, 0, 2)):
        super().__init__(4 * (max(pages) + 1))
        self.pages = torch.tensor(pages)

    def slots(self, positions):
        return self.pages[positions // 4] * 4 + positions % 4

    def forward(self, k, v, positions):
        keys, values, _ = super().forward(k, v, positions)
        seen = torch.arange(int(positions[-1]) + 1)
        return keys[:, :, self.slots(seen)], values[:, :, self.slots(seen)], seen


class Core(nn.Module):
    scale, window, fused = HEAD**-0.5, 1000, True

    def forward(self, q, k, v, positions, held):
        back = positions[:, None] - held
        visible = (back >= 0) & (back < self.window) & (held >= 0)
        if self.fused:
            return F.scaled_dot_product_attention(q, k, v, visible, scale=self.scale)
        return (q @ k.transpose(-1, -2) * self.scale).masked_fill(~visible, -torch.inf).softmax(-1) @ v


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.rotary, self.cache, self.core = Rotary(), NoCache(), Core()

    def forward(self, x, positions):
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = self.rotary(q, positions), self.rotary(k, positions)
        k, v, held = self.cache(k, v, positions)
        return self.out(self.core(q, k, v, positions, held).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width=128):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, width), nn.GELU(), nn.Linear(width, WIDTH, bias=False)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x, positions):
        x = x + self.attn(self.norm1(x), positions)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    prompt = None
    """The tokens of the first call. Each later call has one."""
    samples = None
    """The size of a micro-batch."""

    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(WORDS, WIDTH), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, WORDS)

    def call(self, ids, positions):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, positions)
        return self.head(x)

    def forward(self, ids):
        positions = torch.arange(ids.shape[1])
        if self.samples:
            return torch.cat([self.call(part, positions) for part in ids.split(self.samples)])
        if self.prompt:
            spans = [positions[: self.prompt], *positions[self.prompt :].split(1)]
            return torch.cat([self.call(ids[:, span], span) for span in spans], 1)
        return self.call(ids, positions)


class Stateful(Decoder):
    """`generate` feeds it, and it keeps its cache inside."""

    def forward(self, input_ids, input_pos=None):
        return self.call(input_ids, torch.arange(input_ids.shape[1]) if input_pos is None else input_pos)


def decoder(window=1000, fused=True):
    torch.manual_seed(0)
    model = Decoder().eval()
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    for block in model.blocks:
        block.attn.core.window, block.attn.core.fused = window, fused
    return model


def tokens(length=12, batch=1):
    return (torch.randint(WORDS, (batch, length), generator=torch.Generator().manual_seed(1)),)


def decoding(golden, cache, prompt=5):
    model = copy.deepcopy(golden)
    model.prompt = prompt
    for block in model.blocks:
        block.attn.cache = copy.deepcopy(cache)
    return model


def stateful(golden, cache):
    model = decoding(golden, cache)
    model.__class__ = Stateful
    return model


class Shards(nn.Module):
    """Tensor parallelism in one process."""

    def __init__(self, mlp, count):
        super().__init__()
        self.shards = nn.ModuleList(Mlp(128 // count) for _ in range(count))
        for place, shard in enumerate(self.shards):
            for own, whole, axis in (
                (shard.up.weight, mlp.up.weight, 0),
                (shard.up.bias, mlp.up.bias, 0),
                (shard.down.weight, mlp.down.weight, 1),
            ):
                own.data = whole.data.chunk(count, axis)[place].clone()

    def forward(self, x):
        return sum(shard(x) for shard in self.shards)


def sharded(golden, count=2):
    model = copy.deepcopy(golden)
    for block in model.blocks:
        block.mlp = Shards(block.mlp, count)
    return model


def with_adjacent_pairs(golden):
    """Queries and keys as llama.cpp has them."""
    model = copy.deepcopy(golden)
    for block in model.blocks:
        block.attn.rotary.adjacent = True
        for weight in (*block.attn.q.parameters(), *block.attn.k.parameters()):
            weight.data = weight.data.unflatten(0, (-1, 2, HEAD // 2)).transpose(1, 2).reshape(weight.shape)
    return model
