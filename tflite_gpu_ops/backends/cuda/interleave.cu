// Interleaves the CHANNELS planes of images of bytes. A thread takes RUN pixels.
// They pass through shared memory, so that each store of a warp fills whole sectors.
#define WORDS (RUN / 4)

extern "C" __global__ void __launch_bounds__(THREADS) interleave(const u8* x, u8* y, int samples) {
  alignas(16) __shared__ u8 staged[THREADS * CHANNELS * RUN];
  unsigned pixel = (blockIdx.x * THREADS + threadIdx.x) * RUN, pixels = samples * (IMAGES * PLACES);
  wait_for_input();

  unsigned planes[CHANNELS][WORDS], words[CHANNELS * WORDS];
#pragma unroll
  for (int c = 0; c < CHANNELS; c++)
    load_piece<RUN>(planes[c], 0, x + (pixel / PLACES * (CHANNELS * PLACES) + pixel % PLACES) + c * PLACES, pixel < pixels, 0);
#pragma unroll
  for (int i = 0; i < CHANNELS * WORDS; i++) {
    auto pair = [&](int at) {
      int first = at / CHANNELS, second = (at + 1) / CHANNELS;
      return __byte_perm(planes[at % CHANNELS][first / 4], planes[(at + 1) % CHANNELS][second / 4], first % 4 + 16 * (4 + second % 4));
    };
    words[i] = __byte_perm(pair(4 * i), pair(4 * i + 2), 0x5410);
  }
#pragma unroll
  for (int c = 0; c < CHANNELS; c++) store_piece<RUN>(words, c, staged + (threadIdx.x * CHANNELS + c) * RUN);
  __syncwarp();
#pragma unroll
  for (int c = 0; c < CHANNELS; c++) {
    unsigned within = ((threadIdx.x / 32 * CHANNELS + c) * 32 + threadIdx.x % 32) * RUN, offset = blockIdx.x * sizeof staged + within;
    load_piece<RUN>(words, c, staged + within, true, 0);
    if (offset < pixels * CHANNELS) store_piece<RUN>(words, c, y + offset);
  }
}
