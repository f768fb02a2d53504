#!/usr/bin/env bash
# Writes model_generated.py. Usage: generate.sh LITERT/tflite/converter/schema/schema.fbs, with flatc on the PATH.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp "$1" "$scratch/model.fbs"

# LiteRT 2.4.1 reads two fields that older checkouts of its schema lack.
append() { grep -q "$2:" "$1" || sed -i "/^table $3 /,/^}/ s/^}/  $2: $4;\n}/" "$1"; }
append "$scratch/model.fbs" block_shape BlockwiseQuantization '[int]'
append "$scratch/model.fbs" quant_spec FullyConnectedOptions '[ubyte]'

flatc --python --gen-onefile -o "$(dirname "$0")" "$scratch/model.fbs"
