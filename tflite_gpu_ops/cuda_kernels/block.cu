// A 3x3 depthwise convolution with the 1x1 projection after it, and any convolution that expands before it.
// Nothing between them leaves the processor.
//
// Lanes 4g to 4g + 3 own a patch that is four pixels wide, and share out each chunk of 16 channels. A warp walks a
// chunk down its eight patches: it expands a line, packs each channel's four pixels into a word, and takes the next
// two pixels from the patch to the right. SEGMENT patches lie side by side in the image and give COLUMNS outputs.
// Shared memory holds a uint4 for each lane, chunk and line: the lane's channels of four pixels, as mma takes them.
#define WARPS (THREADS / 32)
#define LINES ((ROWS - 1) * STRIDE + 3)
#define OUTPUTS (4 / STRIDE)   // of a patch in each row
#define BANDS (ROWS / STRIDE)  // each has four outputs of a patch
#define OWNED (2 * COLUMN_TILES)

struct Patch {
  int image, row, column, columns;  // its first output, and how many of a row it stores
  int top, left;                    // its first input

  DEVICE Patch(int index, int images) {
    unsigned segment = blockIdx.x * (8 / SEGMENT) + index / SEGMENT, within = index % SEGMENT * OUTPUTS;
    image = segment / (ACROSS * DOWN), row = segment / ACROSS % DOWN * ROWS, column = segment % ACROSS * COLUMNS + within;
    columns = image < images ? min(COLUMNS - (int)within, OUT_WIDTH - column) : 0;
    image = min(image, images - 1), top = row * STRIDE - PAD_TOP, left = column * STRIDE - PAD_LEFT;
  }

  // Outside the image, the nearest pixel is read and masked later.
  DEVICE int line(int index) const { return min(max(top + index, 0), HEIGHT - 1); }
  DEVICE int pixel(int index) const { return min(max(left + index, 0), WIDTH - 1); }
};

// One step of a product: chunks 2 * step and the next, of the `count` that start at `chunks`.
DEVICE void read_step(unsigned (&runs)[4][2], const uint4* chunks, int step, int count) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    uint4 four = (half == 0 || count % 2 == 0 || 2 * step + 1 < count) ? chunks[(2 * step + half) * 32] : make_uint4(0, 0, 0, 0);
    runs[0][half] = four.x, runs[1][half] = four.y, runs[2][half] = four.z, runs[3][half] = four.w;
  }
}

#if EXPANDS
// Four bytes of the expansion's window at each of a patch's pixels, in units as convolution.cu gathers them.
DEVICE uint4 gathered(const u8* x, const int2* units, unsigned padding, const Patch& patch, int line) {
  unsigned four[4];
#pragma unroll
  for (int i = 0; i < 4 / UNIT; i++) {
    int2 unit = units[i];
    int down = patch.line(line) * In::stride_y + unit.x, start = (patch.image * In::height + down) * In::row_bytes;
#pragma unroll
    for (int p = 0; p < 4; p++) {
      int right = patch.pixel(p) * In::step_bytes + unit.y;
      bool inside = (!In::pads_y || (unsigned)down < In::height) && (!In::pads_x || (unsigned)right < In::row_bytes);
      load_piece<UNIT>(four + p, i, x + (start + right), inside, padding);
    }
  }
  return make_uint4(four[0], four[1], four[2], four[3]);
}

// Gives the depthwise input line by line: a word of four pixels for each of the lane's channels.
struct Source {
  static constexpr int steps = (IN_CHUNKS + 1) / 2;
  const uint4* lines;
  Epilogue<Expand, 4> epilogue;
  uint4 weights[steps];
  unsigned weight_offset;

  DEVICE Source(const u8*, const uint4* lines, const int* constants, const Patch&, int chunk, int lane)
      : lines(lines), epilogue(constants + EXPAND_WORDS, 16 * chunk + lane % 4 * 4) {
    weight_offset = repeat_byte(constants[EXPAND_WORDS + WORD_WEIGHT_OFFSET]);
#pragma unroll
    for (int step = 0; step < steps; step++) weights[step] = ((const uint4*)(constants + EXPAND_WEIGHTS))[(chunk * steps + step) * 32 + lane];
  }

  DEVICE void read(unsigned (&channels)[4], int line) const {
    Sums<Expand, 2, 2, steps == 1> sums;
#pragma unroll
    for (int step = 0; step < steps; step++) {
      unsigned runs[4][2];
      read_step(runs, lines + line * (IN_CHUNKS * 32), step, IN_CHUNKS);
      sums.add(runs, weights + step, weight_offset);
    }
#pragma unroll
    for (int c = 0; c < 4; c++) {
      int four[4] = {sums.at(0, c, epilogue), sums.at(1, c, epilogue), sums.at(2, c, epilogue), sums.at(3, c, epilogue)};
      channels[c] = epilogue.finish(four, c, 0);
    }
  }
};
#else
struct Source {
  unsigned pixels[LINES][4];

  DEVICE Source(const u8* x, const uint4*, const int*, const Patch& patch, int chunk, int lane) {
    x += patch.image * (HEIGHT * WIDTH * CHANNELS) + min(16 * chunk + lane % 4 * 4, CHANNELS - 4);
#pragma unroll
    for (int i = 0; i < 4 * LINES; i++)
      pixels[i / 4][i % 4] = *(const unsigned*)(x + (patch.line(i / 4) * WIDTH + patch.pixel(i % 4)) * CHANNELS);
  }

  DEVICE void read(unsigned (&channels)[4], int line) const { transpose(pixels[line], channels); }
};
#endif

DEVICE void filter_chunk(const Source& source, const int* constants, const Patch& patch, int channel, uint4* bands) {
  const int* words = constants + DEPTHWISE_WORDS;
  const Epilogue<Depthwise, 4> epilogue(words, channel);
  unsigned padding = repeat_byte(words[WORD_PADDING]), weight_offset = repeat_byte(words[WORD_WEIGHT_OFFSET]) >> 8;
  unsigned filters[3][4], inside = 0;
#pragma unroll
  for (int i = 0; i < 3; i++)
    load_piece<16>(filters[i], 0, (const u8*)(constants + DEPTHWISE_WEIGHTS + i * (16 * CHUNKS) + channel), true, 0);
#pragma unroll
  for (int p = 0; p < 4; p++) inside |= (unsigned)(patch.left + p) < WIDTH ? 255u << 8 * p : 0;

  unsigned taps[LINES][OUTPUTS][4], results[4];
  int offsets[LINES][OUTPUTS][4] = {};  // the weights' offset times the line's sum, which several output rows share
#pragma unroll
  for (int line = 0; line < LINES; line++) {
    unsigned channels[4], mask = (unsigned)(patch.top + line) < HEIGHT ? inside : 0;
    source.read(channels, line);
#pragma unroll
    for (int c = 0; c < 4; c++) {
      unsigned own = (channels[c] & mask) | (padding & ~mask), next = from_four_lanes_on(own);
#pragma unroll
      for (int o = 0; o < OUTPUTS; o++) {
        taps[line][o][c] = o ? __byte_perm(own, next, 0x3210 + 0x1111 * o * STRIDE) : own;
        if (Depthwise::offsets_weights) offsets[line][o][c] = dot4<Depthwise::x_signed>(taps[line][o][c], weight_offset, 0);
      }
    }
    if (line < 2 || line % STRIDE) continue;
    int row = (line - 2) / STRIDE;
#pragma unroll
    for (int o = 0; o < OUTPUTS; o++) {
      int sums[4];
#pragma unroll
      for (int c = 0; c < 4; c++) {
        sums[c] = wrapping_add(epilogue.bias(c), offsets[line - 2][o][c] + offsets[line - 1][o][c] + offsets[line][o][c]);
#pragma unroll
        for (int i = 0; i < 3; i++) sums[c] = dot4<Depthwise::x_signed>(taps[line - 2 + i][o][c], filters[i][c], sums[c]);
      }
      results[row % STRIDE * OUTPUTS + o] = epilogue.finish(sums, 0, 1);
    }
    if ((row + 1) % STRIDE == 0) bands[row / STRIDE * (CHUNKS * 32)] = make_uint4(results[0], results[1], results[2], results[3]);
  }
}

DEVICE void project(const uint4* chunks, const u8* other, u8* y, const int* constants, const Patch& patch, int band, int chunk, int lane) {
  constexpr int steps = (CHUNKS + 1) / 2, loads = COLUMN_TILES / 2;
  const uint4* weights = (const uint4*)(constants + PROJECT_WEIGHTS) + chunk * (steps * loads * 32) + lane;
  int channel = (chunk * 4 + lane % 4) * OWNED, row = patch.row + band * STRIDE;
  auto place = [&](int p) {
    bool exists = row + p / OUTPUTS < OUT_HEIGHT && p % OUTPUTS < patch.columns;
    int base = ((patch.image * OUT_HEIGHT + row) * OUT_WIDTH + patch.column) * OUT_CHANNELS;
    return Place<OWNED>{exists, base, (p / OUTPUTS * OUT_WIDTH + p % OUTPUTS) * OUT_CHANNELS, channel, OUT_CHANNELS};
  };
  unsigned residuals[4][OWNED / 4] = {}, weight_offset = repeat_byte(constants[PROJECT_WORDS + WORD_WEIGHT_OFFSET]);
#pragma unroll
  for (int p = 0; p < (Project::addition ? 4 : 0); p++) place(p).load(residuals[p], other);

  Sums<Project, 2, COLUMN_TILES, steps == 1> sums;
#pragma unroll 6
  for (int step = 0; step < steps; step++) {
    unsigned runs[4][2];
    uint4 loaded[loads];
#pragma unroll
    for (int i = 0; i < loads; i++) loaded[i] = weights[(step * loads + i) * 32];
    read_step(runs, chunks, step, CHUNKS);
    sums.add(runs, loaded, weight_offset);
  }
  const Epilogue<Project, OWNED> epilogue(constants + PROJECT_WORDS, channel);
#pragma unroll
  for (int p = 0; p < 4; p++) sums.store(p, epilogue, residuals[p], place(p), y);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    block(const u8* x, const u8* other, u8* y, const int* __restrict__ constants, int samples, const int2* __restrict__ units) {
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  uint4 *bands = shared_memory() + lane, *lines = bands + BANDS * CHUNKS * 32;
  const Patch patch(lane / 4, samples * IMAGES);
  wait_for_input();

#if EXPANDS
  constexpr int turns = (LINES * IN_CHUNKS + WARPS - 1) / WARPS;
  unsigned padding = repeat_byte(constants[EXPAND_WORDS + WORD_PADDING]);
  uint4 staged[turns];  // all loads are on their way before the first is stored
#pragma unroll
  for (int turn = 0; turn < turns; turn++) {
    unsigned task = min(turn * WARPS + warp, LINES * IN_CHUNKS - 1);
    staged[turn] = gathered(x, units + (task % IN_CHUNKS * 4 + lane % 4) * (4 / UNIT), padding, patch, task / IN_CHUNKS);
  }
#pragma unroll
  for (int turn = 0; turn < turns; turn++) lines[min(turn * WARPS + warp, LINES * IN_CHUNKS - 1) * 32] = staged[turn];
  __syncthreads();
#endif

#pragma unroll 1
  for (int chunk = warp; chunk < CHUNKS; chunk += WARPS)
    filter_chunk(Source(x, lines, constants, patch, chunk, lane), constants, patch, 16 * chunk + lane % 4 * 4, bands + chunk * 32);
  __syncthreads();

#pragma unroll 1
  for (unsigned task = warp; task < BANDS * OUT_CHUNKS; task += WARPS)
    project(bands + task % BANDS * (CHUNKS * 32), other, y, constants, patch, task % BANDS, task / BANDS, lane);
}
