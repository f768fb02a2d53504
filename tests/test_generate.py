"""The example that generates tokens, against LiteRT fed one token at a time."""

import generate
import numpy as np
import pytest

from .support.litert import LiteRT


def literts_logits(path, text):
    decode = LiteRT(path.read_bytes()).interpreter.get_signature_runner("decode")
    caches = {name: np.zeros(x["shape"], "f") for name, x in decode.get_input_details().items() if "cache" in name}
    for position, token in enumerate(text):
        mask = np.where(np.arange(64) <= position, 0, -np.inf).astype("f").reshape(1, 1, 1, 64)
        caches = decode(tokens=np.int32([[token]]), input_pos=np.int32([position]), mask=mask, **caches)
        yield caches.pop("logits").ravel().astype("d")


def test_prompts_of_unequal_length_get_literts_tokens_and_perplexity(data, capsys):
    path, prompts = data / "converted" / "llama_wo4.tflite", [range(100, 118), range(7, 27)]
    generate.main([str(path), *(" ".join(map(str, prompt)) for prompt in prompts), "--tokens", "3"])
    *lines, last = capsys.readouterr().out.splitlines()
    losses = []
    for line in lines:
        text = [int(word) for word in line.split() if word != "->"]
        logits = np.array(list(literts_logits(path, text[:-1])))
        assert line.split("-> ")[1].split() == list(map(str, logits[-3:].argmax(1)))
        losses += list(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), text[1:]])
    assert float(last.split()[-1]) == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)
