#!/usr/bin/env bash
# Puts LiteRT's Linux aarch64 wheel and qemu-user into one folder, and changes nothing outside it.
# It needs Debian 12 on x86-64, with pip. Afterwards FOLDER/python-a53 SCRIPT.py runs a script on that core.
set -euo pipefail
folder=$(realpath -m "${1:?usage: install.sh FOLDER}")

mkdir -p "$folder"/{apt/lists/partial,apt/archives/partial,host,sysroot}
: > "$folder/apt/status"
apt=(
  apt-get -qq -o Dir::State::lists="$folder/apt/lists" -o Dir::State::status="$folder/apt/status"
  -o Dir::Cache="$folder/apt" -o APT::Architectures::=amd64 -o APT::Architectures::=arm64
  -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)"
)
"${apt[@]}" update
cd "$folder/apt/archives"
"${apt[@]}" download qemu-user-static:amd64 {python3.11-minimal,libpython3.11-minimal,libpython3.11-stdlib}:arm64 \
  {libc6,libgcc-s1,libstdc++6,zlib1g,libexpat1,libffi8,libssl3,libbz2-1.0,liblzma5}:arm64
dpkg --fsys-tarfile qemu-user-static_*.deb | tar -x -C "$folder/host" ./usr/bin/qemu-aarch64-static
for package in *_arm64.deb; do dpkg -x "$package" "$folder/sysroot"; done
python3 -m pip install -q --disable-pip-version-check --no-compile --no-deps --only-binary=:all: --python-version 3.11 \
  --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
  --upgrade --target "$folder/site" ai-edge-litert==2.4.1 numpy==2.4.6

# qemu shows its guest the host's /proc/cpuinfo, on which LiteRT crashes, and XNNPACK picks its kernels by the core that
# is named there. So each core has a root of its own, where qemu looks first.
add_core() {
  local name=$1 model=$2 variant=$3 part=$4 features="fp asimd aes pmull sha1 sha2 crc32 cpuid $5"
  local root="$folder/root-$name" number
  mkdir -p "$root/proc"
  ln -sfn ../sysroot/lib "$root/lib"
  ln -sfn ../sysroot/usr "$root/usr"
  for number in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\t: %s\n' processor "$number" Features "$features" 'CPU implementer' 0x41 'CPU architecture' 8 \
      'CPU variant' "$variant" 'CPU part' "$part" 'CPU revision' 1
    echo
  done > "$root/proc/cpuinfo"
  cat > "$folder/python-$name" << END
#!/bin/sh
export PYTHONHOME="$folder/sysroot/usr" PYTHONPATH="$folder/site" OPENBLAS_NUM_THREADS=1 OPENBLAS_CORETYPE=ARMV8
unset OPENBLAS_L2_SIZE LD_LIBRARY_PATH PYTHONDONTWRITEBYTECODE
ulimit -c 0
exec "$folder/host/usr/bin/qemu-aarch64-static" -cpu $model -L "$root" "$folder/sysroot/usr/bin/python3.11" -s "\$@"
END
  chmod +x "$folder/python-$name"
}
armv8_2="atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
add_core a53 cortex-a53 0x0 0xd03 ""
add_core a55 cortex-a76 0x2 0xd05 "$armv8_2"  # qemu has no A55, but the A76 has its instructions
add_core a72 cortex-a72 0x0 0xd08 ""
add_core a76 cortex-a76 0x4 0xd0b "$armv8_2"
"$folder/python-a76" -c 'import ai_edge_litert.interpreter'
