#!/usr/bin/env bash
# Writes metadata_generated.py, with flatc on the PATH.
# Usage: generate_metadata.sh TFLITE_SUPPORT/tensorflow_lite_support/metadata/metadata_schema.fbs
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp "$1" "$scratch/metadata.fbs"
flatc --python --gen-onefile --no-warnings -o "$(dirname "$0")" "$scratch/metadata.fbs"
