"""Continues a batch of prompts with a decoder from litert-torch, and gives their perplexity beside a float twin's.

python examples/generate.py decoder.tflite "1 17 4" "1 250 9 33" --tokens 8 --twin float.tflite
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

import torch

import tflite_gpu_ops as tgo

Tensor = torch.Tensor


class Decoder:
    """A model with the signatures `decode` and `prefill_N`, and the caches of one batch."""

    def __init__(self, model: tgo.Model) -> None:
        self.model = model
        inputs = model.signatures["decode"].inputs
        self.caches = {
            x.name: torch.zeros(x.shape, dtype=x.dtype, device=model.device) for x in inputs if "cache" in x.name
        }
        self.position = 0

    def prefill(self, tokens: Tensor) -> None:
        """Takes in [batch, length] tokens, in the longest pieces that the file has a signature for."""
        shapes = {name: {x.name: x.shape for x in each.inputs} for name, each in self.model.signatures.items()}
        names = {shape["tokens"][1]: name for name, shape in shapes.items() if name.startswith(("prefill", "decode"))}
        while tokens.shape[1]:
            length = max(length for length in names if length <= tokens.shape[1])
            self._call(names[length], tokens[:, :length])
            tokens = tokens[:, length:]

    def decode(self, tokens: Tensor) -> Tensor:
        """From a token for each sample to the logits of the next."""
        return self._call("decode", tokens[:, None])["logits"].flatten(1)

    def _call(self, name: str, tokens: Tensor) -> dict[str, Tensor]:
        signature = self.model.signatures[name]
        infos = {x.name: x for x in signature.inputs}
        start, end = self.position, self.position + tokens.shape[1]
        mask = infos["mask"]
        if end > mask.shape[-1]:
            raise ValueError(f"the model's cache holds {mask.shape[-1]} tokens, and this takes {end}")
        positions = torch.arange(start, end)
        is_seen = (torch.arange(mask.shape[-1]) <= positions[:, None]).view(mask.shape)
        inputs = {"tokens": tokens, "input_pos": positions}
        inputs["mask"] = is_seen if mask.dtype == torch.bool else torch.where(is_seen, 0.0, -math.inf)
        if "param_tensor" in infos:  # the converter's GPU composites read the positions from it
            inputs["param_tensor"] = torch.tensor([start, end, end, 0, 0, 0, 0]).view(infos["param_tensor"].shape)
        inputs = {key: x.to(self.model.device, infos[key].dtype) for key, x in inputs.items()}
        result = signature.in_place(**inputs, **self.caches)
        self.caches = {key: result[key] for key in self.caches}
        self.position = end
        return dict(result)


def generate(model: tgo.Model, prompts: Sequence[Sequence[int]], count: int) -> list[list[int]]:
    """The likeliest `count` tokens after each prompt. A longer prompt is still being read while the others write."""
    decoder, texts = Decoder(model), [list(prompt) for prompt in prompts]
    shortest, longest = min(map(len, prompts)), max(map(len, prompts))
    decoder.prefill(torch.tensor([text[: shortest - 1] for text in texts], dtype=torch.int64))
    for position in range(shortest - 1, longest + count - 1):
        best = decoder.decode(torch.tensor([text[position] for text in texts])).argmax(1)
        for text, token in zip(texts, best.tolist(), strict=True):
            if len(text) == position + 1:
                text.append(token)
    return [text[len(prompt) :][:count] for text, prompt in zip(texts, prompts, strict=True)]


def perplexity(model: tgo.Model, texts: Sequence[Sequence[int]]) -> float:
    """Over every token but each text's first."""
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], True, -1).to(model.device)
    decoder = Decoder(model)
    logits = torch.stack([decoder.decode(column) for column in tokens[:, :-1].clamp(min=0).T], 2)
    return torch.nn.functional.cross_entropy(logits, tokens[:, 1:], ignore_index=-1).exp().item()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("prompts", nargs="+", help="each is token numbers with spaces between")
    parser.add_argument("--tokens", type=int, default=16, help="how many to generate")
    parser.add_argument("--twin", type=Path, help="the same decoder in float")
    parser.add_argument("--arithmetic", default="xnnpack")
    options = parser.parse_args(arguments)
    prompts = [list(map(int, prompt.split())) for prompt in options.prompts]
    if not all(prompts):
        parser.error("a prompt needs at least one token")
    models = {path: tgo.load(path, arithmetic=options.arithmetic) for path in (options.model, options.twin) if path}
    endings = generate(models[options.model], prompts, options.tokens)
    for prompt, ending in zip(prompts, endings, strict=True):
        print(*prompt, "->", *ending)
    texts = [prompt + ending for prompt, ending in zip(prompts, endings, strict=True)]
    for path, model in models.items():
        print(f"perplexity of these texts under {path.name}: {perplexity(model, texts):.2f}")


if __name__ == "__main__":
    main()
