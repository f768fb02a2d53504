"""A transformer encoder in plain torch, with the sizes of a converted file and with random weights.

`tgo.to_torch` of such a file keeps the converter's spelling of attention and layer norm, and is a slower peer.
"""

import math
from collections import Counter

import torch
from torch import nn
from torch.nn import functional

from tflite_gpu_ops.importer.file import Subgraph


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, norms_first: bool) -> None:
        super().__init__()
        self.heads = heads
        self.norms_first = norms_first
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        if self.norms_first:
            x = x + self.attention(self.norms[0](x), mask)
            return x + self.mlp(self.norms[1](x))
        x = self.norms[0](x + self.attention(x, mask))
        return self.norms[1](x + self.mlp(x))

    def attention(self, x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.projection(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    """ViT if it begins with patches, and BERT if with a table of tokens."""

    def __init__(self, stem: nn.Module, tokens: int, width: int, blocks: list[Block], classes: int | None) -> None:
        super().__init__()
        self.stem = stem
        self.first_token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(tokens, width))
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes) if classes else nn.Identity()

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        if isinstance(self.stem, nn.Embedding):
            return self.encoded(self.norm(self.stem(x) + self.positions), mask)
        patches = self.stem(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.first_token.expand(len(x), -1, -1), patches], 1) + self.positions
        return self.head(self.norm(self.encoded(x, mask)[:, 0]))

    def encoded(self, x: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        mask = None if mask is None else mask[:, None, None] != 0
        for block in self.blocks:
            x = block(x, mask)
        return x


def encoder_like(subgraph: Subgraph) -> Encoder | None:
    """None unless the file has just the layers of a ViT or a BERT."""

    def shapes(name: str, position: int) -> list[tuple[int, ...]]:
        return [subgraph.tensors[op.inputs[position]].shape for op in subgraph.operators if op.name == name]

    logits, layers = shapes("SOFTMAX", 0), shapes("FULLY_CONNECTED", 1)
    filters, tables = shapes("CONV_2D", 1), shapes("EMBEDDING_LOOKUP", 1)
    if len(set(logits)) != 1 or len(logits[0]) != 4 or len(filters + tables) != 1 or not layers:
        return None
    _, heads, tokens, _ = logits[0]
    width = Counter(depth for _, depth in layers).most_common(1)[0][0]
    hidden = max(depth for _, depth in layers)
    classes = layers[-1][0] if layers[-1][1] == width else None
    if sum(map(math.prod, layers)) != width * (len(logits) * (4 * width + 2 * hidden) + (classes or 0)):
        return None
    stem = nn.Conv2d(filters[0][3], width, filters[0][1], filters[0][1]) if filters else nn.Embedding(*tables[0])
    return Encoder(stem, tokens, width, [Block(width, heads, hidden, bool(filters)) for _ in logits], classes)
