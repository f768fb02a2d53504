// The maximum or the average of bytes over a window. A thread takes RUN channels of ROWS outputs below each other, which
// share lines. A cell outside the image is replaced by the nearest inside, which is in the window too. A sum leaves it out.
#define WORDS (RUN / 4)

#if !AVERAGE
// The maxima of four bytes. That of two 16-bit halves has the maximum of their high bytes, and is one instruction.
struct Totals {
  unsigned even, odd;

  static DEVICE Totals of(unsigned bytes, bool) { return {bytes << 8, bytes}; }
  static DEVICE unsigned larger(unsigned a, unsigned b) { return IS_SIGNED ? __vmaxs2(a, b) : __vmaxu2(a, b); }
  DEVICE Totals with(Totals other) const { return {larger(even, other.even), larger(odd, other.odd)}; }
  DEVICE unsigned bytes(unsigned) const { return __byte_perm(even, odd, 0x7351); }
};
#else
// The sums of four bytes, in 16-bit halves. An int8 counts as its value plus 128.
struct Totals {
  static constexpr unsigned offsets = IS_SIGNED * 0x80808080u;
  unsigned even, odd;

  static DEVICE Totals of(unsigned bytes, bool is_inside) {
    bytes = is_inside ? bytes ^ offsets : 0;
    return {bytes & 0x00ff00ff, __byte_perm(bytes, 0, 0x4341)};
  }
  DEVICE Totals with(Totals other) const { return {even + other.even, odd + other.odd}; }

  // Ties go away from zero. The product's top byte is the quotient, since 256 * count * count is below 2^24.
  DEVICE unsigned bytes(unsigned count) const {
    auto mean = [&](unsigned sum) { return (sum + (IS_SIGNED && sum < 128 * count ? count - 1 : count) / 2) * ((1 << 24) / count + 1); };
    unsigned low = __byte_perm(mean(even & 0xffff), mean(odd & 0xffff), 0x73), high = __byte_perm(mean(even >> 16), mean(odd >> 16), 0x73);
    return __byte_perm(low, high, 0x5410) ^ offsets;
  }
};
#endif

// How many of a window's cells along one axis are inside the image. A spare row has none, but must not divide by zero.
DEVICE int cells(int first, int window, int size) { return PADS ? max(min(first + window, size) - max(first, 0), 1) : window; }

extern "C" __global__ void __launch_bounds__(THREADS) pool(const u8* x, const u8*, u8* y, const int*, int samples, const void*) {
  constexpr int RUNS = CHANNELS / RUN, BANDS = (OUT_HEIGHT + ROWS - 1) / ROWS, LINES = (ROWS - 1) * STRIDE_Y + KERNEL_HEIGHT;
  unsigned index = blockIdx.x * THREADS + threadIdx.x, channel = index % RUNS * RUN, column = index / RUNS % OUT_WIDTH;
  unsigned first_row = index / (RUNS * OUT_WIDTH) % BANDS * ROWS, image = index / (RUNS * OUT_WIDTH * BANDS);
  int first_line = first_row * STRIDE_Y - PAD_TOP, first_cell = column * STRIDE_X - PAD_LEFT;
  if (image >= samples * IMAGES) return;
  wait_for_input();

  Totals totals[ROWS][WORDS];
#pragma unroll
  for (int line = 0; line < LINES; line++) {
    unsigned top = image * HEIGHT + min(max(first_line + line, 0), HEIGHT - 1);
    Totals across[WORDS];
#pragma unroll
    for (int k = 0; k < KERNEL_WIDTH; k++) {
      unsigned words[WORDS], left = min(max(first_cell + k, 0), WIDTH - 1);
      bool is_inside = !PADS || ((unsigned)(first_line + line) < HEIGHT && (unsigned)(first_cell + k) < WIDTH);
      load_piece<RUN>(words, 0, x + ((top * WIDTH + left) * CHANNELS + channel), true, 0);
#pragma unroll
      for (int i = 0; i < WORDS; i++) across[i] = k ? across[i].with(Totals::of(words[i], is_inside)) : Totals::of(words[i], is_inside);
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      int k = line - row * STRIDE_Y;
#pragma unroll
      for (int i = 0; i < WORDS; i++)
        if (k >= 0 && k < KERNEL_HEIGHT) totals[row][i] = k ? totals[row][i].with(across[i]) : across[i];
    }
  }
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    unsigned words[WORDS], pixel = (image * OUT_HEIGHT + first_row + row) * OUT_WIDTH + column;
    unsigned count = cells(first_line + row * STRIDE_Y, KERNEL_HEIGHT, HEIGHT) * cells(first_cell, KERNEL_WIDTH, WIDTH);
#pragma unroll
    for (int i = 0; i < WORDS; i++) words[i] = totals[row][i].bytes(count);
    if (OUT_HEIGHT % ROWS == 0 || first_row + row < OUT_HEIGHT) store_piece<RUN>(words, 0, y + slotted(pixel * CHANNELS + channel));
  }
}
