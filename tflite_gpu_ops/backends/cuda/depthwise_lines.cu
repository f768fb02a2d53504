// An integer depthwise convolution with any filter height and any number of channels. A thread takes 4 channels of
// COLUMNS outputs in one row, and loops over the filter's rows. As in depthwise.cu, one dot4 covers four taps.
// The last four channels may overlap the ones before, and then two threads store the same bytes.
#define QUADS ((CHANNELS + 3) / 4)
#define ACROSS ((OUT_WIDTH + COLUMNS - 1) / COLUMNS)
#define PIXELS ((COLUMNS - 1) * STRIDE_X + KERNEL_WIDTH)
#define SPANS ((PIXELS + 3) / 4)
#define WORDS ((KERNEL_WIDTH + 3) / 4)  // of a filter's row

// Adds the products of a filter's row, which has a word of zeros at each end, and the line from pixel `start` on.
DEVICE int with_row(int sum, const unsigned (&taps)[SPANS][4], int c, int start, const unsigned (&row)[WORDS + 2]) {
#pragma unroll
  for (int i = 0; i <= WORDS; i++)
    if (4 * i < start % 4 + KERNEL_WIDTH)
      sum = dot4<Layer::x_signed>(taps[start / 4 + i][c], __byte_perm(row[i], row[i + 1], 0x7654 - start % 4 * 0x1111), sum);
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    depthwise_lines(const u8* x, const u8* other, u8* y, const int* words, int samples, const uint4* weights) {
  unsigned id = blockIdx.x * THREADS + threadIdx.x, image = id / (QUADS * ACROSS * OUT_HEIGHT);
  int quad = id % QUADS, column = id / QUADS % ACROSS * COLUMNS, row = id / (QUADS * ACROSS) % OUT_HEIGHT;
  int channel = min(4 * quad, CHANNELS - 4), left = column * STRIDE_X - PAD_LEFT, top = row * STRIDE_Y - PAD_TOP;
  unsigned padding = repeat_byte(words[WORD_PADDING]), offsets[WORDS + 2] = {};
#pragma unroll
  for (int i = 0; i < KERNEL_WIDTH; i++) offsets[1 + i / 4] |= (words[WORD_WEIGHT_OFFSET] & 255u) << i % 4 * 8;
  const Epilogue<Layer, 4> epilogue(words, 4 * quad);
  if (image >= samples * IMAGES) return;
  x += (((long long)image * HEIGHT + top) * WIDTH + left) * CHANNELS + channel;
  int sums[COLUMNS][4];
#pragma unroll
  for (int i = 0; i < COLUMNS * 4; i++) sums[i / 4][i % 4] = epilogue.bias(i % 4);
  wait_for_input();

  constexpr int loads = PIXELS * 4 / IN_PIECE, unrolled = loads < 24 ? 24 / loads : 1;  // short lines are loaded together
#pragma unroll unrolled
  for (int down = 0; down < KERNEL_HEIGHT; down++, x += DILATION_Y * WIDTH * CHANNELS) {
    unsigned width = (unsigned)(top + down * DILATION_Y) < HEIGHT ? WIDTH : 0, taps[SPANS][4], filters[4][WORDS + 2] = {};
#pragma unroll
    for (int span = 0; span < SPANS; span++) {
      unsigned pixels[4] = {};
#pragma unroll
      for (int i = 0; i < 4 * 4 / IN_PIECE; i++) {
        int pixel = i / (4 / IN_PIECE), piece = i % (4 / IN_PIECE), right = (4 * span + pixel) * DILATION_X;
        if (4 * span + pixel < PIXELS)
          load_piece<IN_PIECE>(pixels + pixel, piece, x + right * CHANNELS + piece * IN_PIECE, (unsigned)(left + right) < width, padding);
      }
      transpose(pixels, taps[span]);
    }
#pragma unroll
    for (int i = 1; i <= WORDS; i++) {
      uint4 four = load_filters<Layer::weight_bits>(weights, (down * WORDS + i - 1) * QUADS + quad);
      filters[0][i] = four.x, filters[1][i] = four.y, filters[2][i] = four.z, filters[3][i] = four.w;
    }
#pragma unroll
    for (int i = 0; i < COLUMNS * 4; i++) {
      int &sum = sums[i / 4][i % 4], start = i / 4 * STRIDE_X;
      sum = with_row(sum, taps, i % 4, start, filters[i % 4]);
      if (Layer::offsets_weights) sum = with_row(sum, taps, i % 4, start, offsets);
    }
  }

  int out = ((image * OUT_HEIGHT + row) * OUT_WIDTH + column) * CHANNELS + channel;
#pragma unroll
  for (int o = 0; o < COLUMNS; o++) {
    bool stored = OUT_WIDTH % COLUMNS == 0 || column + o < OUT_WIDTH;
    unsigned residual = 0;
#pragma unroll
    for (int i = 0; i < (Layer::addition ? 4 / IN_PIECE : 0); i++)
      load_residual<Layer, IN_PIECE>(&residual, i, other, out + i * IN_PIECE, o * CHANNELS, stored);
    unsigned bytes = epilogue.finish(sums[o], 0, 1, residual);
#pragma unroll
    for (int i = 0; i < 4 / OUT_PIECE; i++)
      if (stored) store_piece<OUT_PIECE>(&bytes, i, y + slotted(out + o * CHANNELS) + i * OUT_PIECE);
  }
}
