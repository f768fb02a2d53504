// An integer convolution as a matrix product on tensor cores: a row for each output pixel, a column for each channel.
// A warp owns 16 * ROW_TILES rows and 8 * COLUMN_TILES columns. Weights are permuted on the host so that a lane's
// operands and results are neighbouring bytes, which go straight between memory and registers.
#define ROWS (2 * ROW_TILES)      // of a lane
#define OWNED (2 * COLUMN_TILES)  // channels of a lane
#define RUN_WORDS (RUN / 4)       // a lane reads RUN bytes of each row at each step
#define LOADS (RUN / 8 * COLUMN_TILES / 2)
#define UNITS (RUN / UNIT)

// Reads the lane's share of its rows. A window is gathered in aligned units, each wholly inside or outside the image.
struct Reader {
  const u8* x;
  const int2* units;  // how many lines down and bytes across each unit lies from the window's anchor
  int quarter;
  unsigned padding;
  int start[ROWS], line[ROWS], across[ROWS];

  DEVICE void aim(int first_row, int rows) {
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      unsigned row = min(first_row + 8 * r, rows - 1);
      line[r] = row / OUT_WIDTH % OUT_HEIGHT * STRIDE_Y, across[r] = row % OUT_WIDTH * (STRIDE_X * CHANNELS);
      int top = row / (OUT_WIDTH * OUT_HEIGHT) * HEIGHT + line[r];
      start[r] = GATHERS ? top * (WIDTH * CHANNELS) + across[r] : row * CHANNELS + quarter * RUN;
    }
  }

  DEVICE int2 unit(int step, int index) const { return units[(step * 4 + quarter) * UNITS + index]; }

  DEVICE void read(unsigned (&runs)[ROWS][RUN_WORDS], int step, const int2 (&places)[UNITS]) const {
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      if (!GATHERS) {
        bool present = (step + 1) * 4 * RUN <= CHANNELS || (step * 4 + quarter) * RUN < CHANNELS;
        load_piece<RUN>(runs[r], 0, x + start[r] + step * 4 * RUN, present, 0);
        continue;
      }
#pragma unroll
      for (int i = 0; i < UNITS; i++) {
        int down = places[i].x, right = places[i].y;
        bool inside = (!PADS_Y || (unsigned)(line[r] + down) < HEIGHT) &&
                      (!PADS_X || (unsigned)(across[r] + right) < WIDTH * CHANNELS);
        load_piece<UNIT>(runs[r], i, x + (start[r] + (down * (WIDTH * CHANNELS) + right)), inside, padding);
      }
    }
  }
};

// What one step needs besides the input.
struct Constants {
  uint4 weights[LOADS];
  int2 places[UNITS];

  DEVICE void load(const uint4* all, const Reader& reader, int step) {
#pragma unroll
    for (int i = 0; i < LOADS; i++) weights[i] = all[(step * LOADS + i) * 32];
#pragma unroll
    for (int i = 0; i < UNITS; i++) places[i] = GATHERS ? reader.unit(step, i) : make_int2(0, 0);
  }
};

struct Sums {
  int tiles[ROW_TILES][COLUMN_TILES][4] = {};
  int offsets[ROW_TILES][4] = {};  // the weights' offset times each row's sum

  DEVICE void add(const unsigned (&runs)[ROWS][RUN_WORDS], const Constants& constants, unsigned weight_offset) {
#pragma unroll
    for (int half = 0; half < RUN / 8; half++)
#pragma unroll
      for (int m = 0; m < ROW_TILES; m++) {
        const unsigned *top = runs[2 * m] + 2 * half, *bottom = runs[2 * m + 1] + 2 * half;
        if (OFFSETS_WEIGHTS) multiply_tiles(offsets[m], top, bottom, weight_offset, weight_offset);
#pragma unroll
        for (int j = 0; j < COLUMN_TILES; j++) {
          if (STEPS * RUN == 8)  // with one product in all, starting from the offsets costs nothing
            for (int i = 0; i < 4; i++) tiles[m][j][i] = offsets[m][i];
          const uint4& w = constants.weights[(half * COLUMN_TILES + j) / 2];
          multiply_tiles(tiles[m][j], top, bottom, j % 2 ? w.z : w.x, j % 2 ? w.w : w.y);
        }
      }
  }

  DEVICE int at(int r, int channel) const {
    int sum = tiles[r / 2][channel / 2][r % 2 * 2 + channel % 2];
    return STEPS * RUN == 8 ? sum : wrapping_add(sum, offsets[r / 2][r % 2 * 2]);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    convolution(const u8* x, const u8* other, u8* y, const int* words, int samples, const uint4* weights) {
  unsigned lane = threadIdx.x % 32, warp = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, chunk = warp % CHUNKS;
  int rows = samples * PLACES, first = warp / CHUNKS * (8 * ROWS * REPEATS), channel = (chunk * 4 + lane % 4) * OWNED;
  if (first >= rows) return;
  Reader reader = {x, (const int2*)(weights + CHUNKS * STEPS * LOADS * 32), (int)lane % 4};
  reader.padding = repeat_byte(words[WORD_PADDING]);
  unsigned weight_offset = repeat_byte(words[WORD_WEIGHT_OFFSET]);
  weights += chunk * (STEPS * LOADS * 32) + lane;
  const Epilogue<OWNED> epilogue(words, channel);
  Constants constants[HOLDS ? STEPS : 1];
#pragma unroll
  for (int step = 0; step < HOLDS * STEPS; step++) constants[step].load(weights, reader, step);
  wait_for_input();

  // With READS_AHEAD the next rows are on their way while these are finished.
  unsigned runs[READS_AHEAD ? STEPS : 1][ROWS][RUN_WORDS];
  auto advance = [&](int first_row) {
    reader.aim(first_row + lane / 4, rows);
#pragma unroll
    for (int step = 0; step < READS_AHEAD * STEPS; step++) reader.read(runs[step], step, constants[step].places);
  };
  advance(first);
#pragma unroll 1
  for (int repeat = 0; repeat < REPEATS && first < rows; repeat++, first += 8 * ROWS) {
    auto is_stored = [&](int r, int piece) {
      return first + (int)lane / 4 + 8 * r < rows && (OUT_CHANNELS % (4 * OWNED) == 0 || channel + piece * PIECE < OUT_CHANNELS);
    };
    int out = (first + lane / 4) * OUT_CHANNELS + channel;
    unsigned residuals[ROWS][OWNED / 4] = {};
#pragma unroll
    for (int r = 0; r < (ADDITION ? ROWS : 0); r++)
#pragma unroll
      for (int i = 0; i < OWNED / PIECE; i++)
        load_piece<PIECE>(residuals[r], i, other + out + (8 * r * OUT_CHANNELS + i * PIECE), is_stored(r, i), 0);

    Sums sums;
    constexpr int unrolled = UNROLLED_STEPS;
#pragma unroll unrolled
    for (int step = 0; step < STEPS; step++) {
      if (!HOLDS) constants[0].load(weights, reader, step);
      if (!READS_AHEAD) reader.read(runs[0], step, constants[HOLDS * step].places);
      sums.add(runs[READS_AHEAD * step], constants[HOLDS * step], weight_offset);
    }
    if (repeat + 1 < REPEATS) advance(first + 8 * ROWS);

#pragma unroll
    for (int r = 0; r < ROWS; r++) {
      unsigned bytes[OWNED / 4];
#pragma unroll
      for (int c = 0; c < OWNED; c += 4) {
        int four[4] = {sums.at(r, c), sums.at(r, c + 1), sums.at(r, c + 2), sums.at(r, c + 3)};
        bytes[c / 4] = epilogue.finish(four, c, residuals[r][c / 4]);
      }
#pragma unroll
      for (int i = 0; i < OWNED / PIECE; i++)
        if (is_stored(r, i)) store_piece<PIECE>(bytes, i, y + out + (8 * r * OUT_CHANNELS + i * PIECE));
    }
  }
}
