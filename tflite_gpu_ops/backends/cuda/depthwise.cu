// An integer depthwise convolution. A thread takes 4 channels of ROWS x COLUMNS outputs. It transposes 4 pixels by
// 4 channels, so that one dot4 covers four taps of a filter row, and neighbouring columns share the words.
// Along a dilated axis those outputs are one dilation apart, so that they still share their taps.
#define QUADS (CHANNELS / 4)
#define LINES ((ROWS - 1) * STRIDE_Y + KERNEL_HEIGHT)
#define PIXELS (COLUMNS - 1 + KERNEL_WIDTH)
#define SPANS ((PIXELS + 3) / 4)

// Which bytes of a span lie under the filter of an output column.
DEVICE unsigned under_filter(int span, int column) {
  unsigned mask = 0;
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (span * 4 + i >= column && span * 4 + i < column + KERNEL_WIDTH) mask |= 255u << 8 * i;
  return mask;
}

// The first output of thread `index` along an axis.
DEVICE constexpr int first_output(unsigned index, unsigned count, unsigned dilation) {
  return index / dilation * (count * dilation) + index % dilation;
}

// Whether a position along an axis is inside the image. Most lines and pixels of a thread need no test at run time.
template <int SIZE, int PAD, int LAST_START>
DEVICE bool is_inside(int start, int offset) {
  return (offset >= PAD && LAST_START + offset < SIZE) || (unsigned)(start + offset) < SIZE;
}

extern "C" __global__ void __launch_bounds__(THREADS) depthwise(
    const unsigned* x, const u8* other, unsigned* y, const int* words, int samples, const uint4* weights) {
  unsigned id = blockIdx.x * THREADS + threadIdx.x, image = id / (QUADS * ACROSS * DOWN);
  constexpr int last_row = first_output(DOWN - 1, ROWS, DILATION_Y), last_column = first_output(ACROSS - 1, COLUMNS, DILATION_X);
  int quad = id % QUADS, column = first_output(id / QUADS % ACROSS, COLUMNS, DILATION_X);
  int row = first_output(id / (QUADS * ACROSS) % DOWN, ROWS, DILATION_Y);
  int left = column * STRIDE_X - PAD_LEFT, top = row * STRIDE_Y - PAD_TOP;
  unsigned padding = repeat_byte(words[WORD_PADDING]), weight_offset = repeat_byte(words[WORD_WEIGHT_OFFSET]);
  unsigned filters[COLUMNS][KERNEL_HEIGHT][SPANS][4];
#pragma unroll
  for (int i = 0; i < KERNEL_HEIGHT * SPANS; i++) {
    uint4 four = load_filters<Layer::weight_bits>(weights, i * QUADS + quad);
    unsigned* filter = filters[0][i / SPANS][i % SPANS];
    filter[0] = four.x, filter[1] = four.y, filter[2] = four.z, filter[3] = four.w;
#pragma unroll
    for (int c = 0; c < 4 * (COLUMNS - 1); c++)
      filters[COLUMNS - 1][i / SPANS][i % SPANS][c] =
          filter[c] << 8 | (i % SPANS ? filters[0][i / SPANS][i % SPANS - 1][c] >> 24 : 0);
  }
  const Epilogue<Layer, 4> epilogue(words, 4 * quad);
  if (image >= samples * IMAGES) return;
  x += (((long long)image * HEIGHT + top) * WIDTH + left) * QUADS + quad;
  int out = ((image * OUT_HEIGHT + row) * OUT_WIDTH + column) * QUADS + quad;
  wait_for_input();

  unsigned taps[LINES][SPANS][4];
#pragma unroll
  for (int line = 0; line < LINES; line++)
#pragma unroll
    for (int span = 0; span < SPANS; span++) {
      unsigned pixels[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        int down = line * DILATION_Y, right = (span * 4 + i) * DILATION_X;
        bool inside = is_inside<HEIGHT, PAD_TOP, last_row * STRIDE_Y - PAD_TOP>(top, down) &&
                      is_inside<WIDTH, PAD_LEFT, last_column * STRIDE_X - PAD_LEFT>(left, right);
        pixels[i] = span * 4 + i >= PIXELS ? 0 : inside ? x[(down * WIDTH + right) * QUADS] : padding;
      }
      transpose(pixels, taps[line][span]);
    }

#pragma unroll
  for (int o = 0; o < COLUMNS; o++) {
    // The weights' offset times the line's sum, which several output rows share. One line of each has the bias.
    int offsets[LINES][4];
#pragma unroll
    for (int i = 0; i < LINES * 4; i++) offsets[i / 4][i % 4] = i / 4 % KERNEL_HEIGHT ? 0 : epilogue.bias(i % 4);
#pragma unroll
    for (int i = 0; i < Layer::offsets_weights * LINES * SPANS * 4; i++) {
      int line = i / (SPANS * 4), span = i / 4 % SPANS, c = i % 4;
      offsets[line][c] = dot4<Layer::x_signed>(taps[line][span][c], weight_offset & under_filter(span, o), offsets[line][c]);
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      int sums[4] = {};
#pragma unroll
      for (int i = 0; i < KERNEL_HEIGHT * 4; i++) sums[i % 4] = wrapping_add(sums[i % 4], offsets[r * STRIDE_Y + i / 4][i % 4]);
#pragma unroll
      for (int i = 0; i < KERNEL_HEIGHT * SPANS * 4; i++) {
        int line = i / (SPANS * 4), span = i / 4 % SPANS, c = i % 4;
        sums[c] = dot4<Layer::x_signed>(taps[r * STRIDE_Y + line][span][c], filters[o][line][span][c], sums[c]);
      }
      int down = r * DILATION_Y, right = o * DILATION_X, offset = (down * OUT_WIDTH + right) * QUADS;
      bool stored = is_inside<OUT_HEIGHT, 0, last_row>(row, down) && is_inside<OUT_WIDTH, 0, last_column>(column, right);
      unsigned residual = 0;
      if (Layer::addition) load_residual<Layer, 4>(&residual, 0, other, 4 * out, 4 * offset, stored);
      unsigned bytes = epilogue.finish(sums, 0, 1, residual);
      if (stored) *(SLOT_RUN == SLOT_PITCH ? y + out + offset : y + slotted(4 * (out + offset)) / 4) = bytes;
    }
  }
}
