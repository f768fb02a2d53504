"""Scores MLPerf Tiny's detector of anomalous sounds, ad01, with decoding and a metric of its own.

The model is an autoencoder of five frames of a log-mel spectrogram. A clip that it rebuilds badly is an anomaly.
DATA.npz holds `spectrograms` as [clips, frames, 128], in decibels, and `labels`, in which 1 marks an anomaly.
"""

import argparse

import torch
from sklearn.metrics import roc_auc_score

import tflite_gpu_ops as tgo

FRAMES = 5


class ReconstructionError:
    def __init__(self, model: tgo.Model) -> None:
        self.model = model

    def preprocess(self, spectrograms: torch.Tensor) -> torch.Tensor:
        """Every run of five frames is one of the model's samples."""
        self.windows = spectrograms.float().unfold(1, FRAMES, 1).transpose(2, 3).flatten(2)
        return self.model.inputs[0].quantize(self.windows.flatten(0, 1))

    def postprocess(self, outputs: torch.Tensor) -> torch.Tensor:
        """One score for each clip."""
        rebuilt = self.model.outputs[0].dequantize(outputs).cpu().reshape(self.windows.shape)
        return (rebuilt - self.windows).square().mean((1, 2))


class AreaUnderCurve:
    def __init__(self, max_fpr: float | None = None) -> None:
        self.max_fpr = max_fpr
        self.scores: list[float] = []
        self.labels: list[int] = []

    def update(self, predictions: torch.Tensor, targets: torch.Tensor) -> None:
        self.scores += predictions.tolist()
        self.labels += targets.tolist()

    def compute(self) -> float:
        return roc_auc_score(self.labels, self.scores, max_fpr=self.max_fpr)


def score(path: str, data: str, arithmetic: str = "micro") -> tgo.Report:
    model = tgo.load(path, arithmetic=arithmetic)
    error = ReconstructionError(model)
    metrics = {"auc": AreaUnderCurve(), "partial_auc": AreaUnderCurve(max_fpr=0.1)}
    return tgo.evaluate(model, data, preprocess=error.preprocess, postprocess=error.postprocess, metrics=metrics)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as ad01_int8.tflite")
    parser.add_argument("data", metavar="DATA.npz")
    parser.add_argument("--arithmetic", default="micro")
    options = parser.parse_args()
    print(score(options.model, options.data, options.arithmetic))
