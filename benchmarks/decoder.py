"""Tokens a second of a decoder's `decode` signature, beside LiteRT's and what the memory's bandwidth allows.

python benchmarks/decoder.py llama_dyn4b32.tflite llamagpu_dyn8.tflite --made-up
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from made_up_decoder import write_decoder
from measure import CORES, copy_bandwidth, seconds
from records import Row, Run, gpu_name, make_parser

import tflite_gpu_ops as tgo

_POSITION = 20  # of the token. These graphs attend to the whole cache wherever it is
_TOLERANCE = 0.1  # of the logits' range, since a dynamic-range layer turns a last place into a whole step


def sample_for(model: tgo.Model) -> dict[str, torch.Tensor]:
    sample = {x.name: torch.zeros(x.shape, dtype=x.dtype) for x in model.signatures["decode"].inputs}
    generator, mask = torch.Generator().manual_seed(0), sample["mask"]
    for name in filter(is_cache, sample):
        sample[name].normal_(generator=generator)
    is_seen = (torch.arange(mask.shape[-1]) <= _POSITION).view(mask.shape)
    sample["mask"] = is_seen if mask.dtype == torch.bool else torch.where(is_seen, 0.0, -1e4)
    sample["tokens"].fill_(7)
    sample["input_pos"].fill_(_POSITION)
    if "param_tensor" in sample:  # the converter's GPU composites read the positions from it
        sample["param_tensor"].view(-1)[:3] = torch.tensor([_POSITION, _POSITION + 1, _POSITION + 1])
    return sample


def is_cache(name: str) -> bool:
    return "cache" in name


def litert(path: Path, sample: dict[str, torch.Tensor], threads: int) -> tuple[np.ndarray, float]:
    """The logits, and XNNPACK's seconds for a token without Python's copies of the caches."""
    interpreter = Interpreter(model_path=str(path), num_threads=threads)
    decode = interpreter.get_signature_runner("decode")
    logits = decode(**{name: x.numpy() for name, x in sample.items()})["logits"]
    return logits, seconds(lambda: decode._interpreter_wrapper.Invoke(decode._subgraph_index), 3, rounds=3)


def decoding(step: Callable, inputs: dict[str, torch.Tensor]) -> Callable[[], None]:
    """Each token takes the caches that the one before gave."""
    inputs = dict(inputs)

    def token() -> None:
        result = step(**inputs)
        inputs.update((name, result[name]) for name in filter(is_cache, result.keys()))

    return token


def least_bytes(path: Path, sample: dict[str, torch.Tensor], batch: int) -> int:
    """The file's weights and each sample's caches, read once. An embedding table counts, as a tied one is read."""
    return path.stat().st_size + batch * sum(x.nbytes for name, x in sample.items() if is_cache(name))


def rows(path: Path, batches: list[int], bandwidth: float) -> list[Row]:
    model = tgo.load(path, arithmetic="xnnpack")
    sample, decode, found = sample_for(model), model.signatures["decode"], []
    (want, alone), (_, threaded) = litert(path, sample, 1), litert(path, sample, CORES)
    for batch in batches:
        inputs = {name: x.to(model.device).expand(batch, *x.shape).contiguous() for name, x in sample.items()}
        error = float(np.abs(decode(**inputs)["logits"][-1].cpu().numpy() - want).max() / np.ptp(want))
        if not error <= _TOLERANCE:
            raise SystemExit(f"{path.name}: the logits differ from LiteRT's by {error:.2g} of their range")
        copying, ours = (batch / seconds(decoding(step, inputs), 10) for step in (decode, decode.in_place))
        theirs = max(min(batch, CORES) / alone, 1 / threaded)
        found.append(
            {
                "model": path.stem,
                "batch": batch,
                "tokens_per_second": ours,
                "copying_tokens_per_second": copying,
                "litert_tokens_per_second": theirs,
                "speedup": ours / theirs,
                "bandwidth_tokens_per_second": batch * bandwidth / least_bytes(path, sample, batch),
                "error": error,
            }
        )
    return found


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--made-up", action="store_true", help="add a decoder of a billion random 4-bit weights")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 16])
    options = parser.parse_args()
    bandwidth = copy_bandwidth()
    run = Run("decoder", options, gpu_name(), bandwidth)
    with tempfile.TemporaryDirectory() as folder:
        made_up = [write_decoder(Path(folder, "made_up_1b_dyn4b32.tflite"))] if options.made_up else []
        for path in *options.models, *made_up:
            for row in rows(path, options.batch_sizes, bandwidth):
                run.add(**row)


if __name__ == "__main__":
    main()
