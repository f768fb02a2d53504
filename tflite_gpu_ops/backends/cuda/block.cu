// A depthwise convolution, with any convolution that expands before it, and any 1x1 projection after it.
// Nothing between them leaves the processor, and all three run on tensor cores.
//
// The images lie side by side, PITCH pixels apart, with their padding between them. A block takes a strip of 32 such
// pixels and ROWS rows of the result. Lanes 4g to 4g + 3 own pixels 4g to 4g + 3, and share out each chunk of 16 channels.
// A warp walks a chunk down the strip: it expands a line, and packs each channel's four pixels into a word.
// The filters are block-diagonal, so that a product gives each lane four outputs of its own channel, from its own words.
// Those four are a band: four columns of a row, or with stride 2, two columns of two rows.
#define WARPS (THREADS / 32)
#define LINES ((ROWS - 1) * STRIDE + KERNEL_HEIGHT)
#define BANDS (ROWS / STRIDE)
#define SPAN (KERNEL_HEIGHT + 2 * (STRIDE - 1))  // the lines under a band
#define UNITS (SPAN * LINE_WORDS)                     // its words
#define PAIRS ((UNITS + 1 + ORDERS / 2) / 2)

typedef Tile<IN_CHUNKS> Line;
typedef Tile<CHUNKS> Band;

struct Pixel {
  int image, row, column;
  bool exists;

  DEVICE int index(int height, int width) const { return (image * height + row) * width + column; }
};

struct Strip {
  int images, start, row, top, first_chunk;

  DEVICE Strip(int images) : images(images) {
    start = blockIdx.x / (PARTS * DOWN) * ADVANCE, first_chunk = blockIdx.x % PARTS * CHUNKS;
    row = blockIdx.x / PARTS % DOWN * ROWS, top = row * STRIDE - PAD_TOP;
  }

  DEVICE bool has_line(int line) const {
    return (line >= PAD_TOP && (DOWN - 1) * ROWS * STRIDE - PAD_TOP + line < HEIGHT) || (unsigned)(top + line) < HEIGHT;
  }

  // Of the depthwise layer, in the first line.
  DEVICE Pixel input(unsigned index) const {
    int image = (start + index) / PITCH, column = (start + index) % PITCH - PAD_LEFT;
    return {image, top, column, image < images && (unsigned)column < WIDTH};
  }

  // In the first band.
  DEVICE Pixel output(unsigned index) const {
    int image = (start + index) / PITCH, column = (start + index) % PITCH / STRIDE;
    return {image, row + (int)(index % STRIDE), column, index < ADVANCE && image < images && column < OUT_WIDTH};
  }
};

#if GATHERS
// Stages the expansion's windows. A lane reads each row of one in aligned words, and shifts them into place.
// The rows' whole words come first, and then their last bytes, packed.
DEVICE void stage(u8* lines, const u8* x, const int* constants, const Strip& strip) {
  constexpr int count = (STAGED + WARPS - 1) / WARPS, rows = (count - 1) * In::stride_y + In::kernel_height;
  constexpr int words = (In::run + 3) / 4, whole = (In::run + 1) / 4, rest = In::run % 4 % 3, loads = (In::run + 6) / 4;
  int first = threadIdx.x / 32 % WARPS * count;
  const Pixel pixel = strip.input(threadIdx.x % 32);
  int top = (pixel.row + FIRST_STAGED + first) * In::stride_y - In::pad_top, left = pixel.column * In::step - In::pad_left;
  int start = (pixel.image * In::height + top) * In::row_bytes + left;
  unsigned padding = repeat_byte(constants[EXPAND_WORDS + WORD_PADDING]), end = strip.images * In::height * In::row_bytes;
  unsigned inside[words] = {}, runs[rows][words];
#pragma unroll
  for (int i = 0; i < In::run; i++) inside[i / 4] |= (unsigned)(left + i) < In::row_bytes ? 255u << i % 4 * 8 : 0;
#pragma unroll
  for (int row = 0; row < rows; row++) {
    int distance = row * In::row_bytes, unaligned = start + distance % 4, aligned = unaligned & ~3;
    unsigned raw[words + 1] = {}, limit = (unsigned)(top + row) < In::height ? end : 0;
#pragma unroll
    for (int i = 0; i < loads; i++) {
      int offset = distance / 4 * 4 + 4 * i;
      load_piece<4>(raw, i, x + aligned + offset, (unsigned)(aligned + offset) < limit, padding);
    }
#pragma unroll
    for (int i = 0; i < words; i++)
      runs[row][i] = (__byte_perm(raw[i], raw[i + 1], 0x3210 + 0x1111 * (unaligned & 3)) & inside[i]) | (padding & ~inside[i]);
  }
#pragma unroll
  for (int line = 0; line < count; line++) {
    unsigned window[4 * IN_CHUNKS] = {};
#pragma unroll
    for (int row = 0; row < In::kernel_height; row++) {
      const unsigned* run = runs[line * In::stride_y + row];
#pragma unroll
      for (int i = 0; i < whole; i++) window[row * whole + i] = run[i];
      if (!rest) continue;
      unsigned &last = window[In::kernel_height * whole + row * rest / 4], taken = row * rest % 4;
      last = taken ? __byte_perm(last, run[words - 1], taken == 1 ? 0x40 : taken == 2 ? 0x5410 : 0x4210) : run[words - 1];
    }
#pragma unroll
    for (int chunk = 0; chunk < IN_CHUNKS; chunk++)
      if (first + line < STAGED) store_piece<16>(window, chunk, lines + (first + line) * Line::bytes + Line::pixel(threadIdx.x % 32) + 16 * chunk);
  }
}
#else
// Stages the input as it is. What lies outside the image is never used.
DEVICE void stage(u8* lines, const u8* x, const int*, const Strip& strip) {
  constexpr int pieces = (PARTS > 1 && !EXPANDS ? 16 * CHUNKS : IN_CHANNELS) / IN_PIECE;
  constexpr int teams = WARPS > pieces ? WARPS / pieces : 1, count = (STAGED + teams - 1) / teams;
#pragma unroll 1
  for (unsigned task = threadIdx.x; task < 32 * pieces * teams; task += THREADS) {
    int first = task / (32 * pieces) % teams * count, index = task / pieces % 32, byte = task % pieces * IN_PIECE;
    int channel = byte + (EXPANDS ? 0 : 16 * strip.first_chunk);
    const Pixel pixel = strip.input(index);
    if (!pixel.exists || channel >= IN_CHANNELS) continue;
    const u8* from = x + ((pixel.index(HEIGHT, WIDTH) + (FIRST_STAGED + first) * WIDTH) * IN_CHANNELS + channel);
    unsigned staged[count][IN_PIECE / 4];  // all loads are on their way before the first is stored
#pragma unroll
    for (int i = 0; i < count; i++)
      if (first + i < STAGED && strip.has_line(FIRST_STAGED + first + i)) load_piece<IN_PIECE>(staged[i], 0, from + i * (WIDTH * IN_CHANNELS), true, 0);
#pragma unroll
    for (int i = 0; i < count; i++)
      if (first + i < STAGED) store_piece<IN_PIECE>(staged[i], 0, lines + (first + i) * Line::bytes + Line::pixel(index) + byte);
  }
}
#endif

// Gives the depthwise input line by line: a word of four pixels for each of the lane's channels.
#if EXPANDS
struct Source {
  static constexpr int steps = (IN_CHUNKS + 1) / 2;
  static constexpr unsigned flip = Expand::offset_at_end * 0x80808080u;  // which `read` leaves to be done with the padding
  Epilogue<Expand, 4> epilogue;
  Rests<ExpandRests> rests;
  uint4 weights[steps];
  unsigned weight_offset;

  DEVICE Source(const int* constants, int chunk, int lane)
      : epilogue(constants + EXPAND_WORDS, 16 * chunk + lane % 4 * 4), rests(constants + EXPAND_WEIGHTS, chunk, lane) {
    weight_offset = repeat_byte(constants[EXPAND_WORDS + WORD_WEIGHT_OFFSET]);
#pragma unroll
    for (int step = 0; step < steps; step++)
      weights[step] = unpack<Expand>(((const PackedWeights<Expand>*)(constants + EXPAND_WEIGHTS))[(chunk * steps + step) * 32 + lane]);
  }

  DEVICE void read(unsigned (&channels)[4], const u8* line, int lane) const {
    Sums<Expand, 2, 2, steps == 1, true> sums;
    sums.start(epilogue);
    Line::multiply(sums, line, lane, [&](int step) { return weights + step; }, weight_offset);
    rests.add<Line>(sums, line, lane);
#pragma unroll
    for (int c = 0; c < 4; c++) {
      int four[4] = {sums.at(0, c, epilogue), sums.at(1, c, epilogue), sums.at(2, c, epilogue), sums.at(3, c, epilogue)};
      channels[c] = epilogue.finish(four, c, 0) ^ flip;
    }
  }
};
#else
struct Source {
  static constexpr unsigned flip = 0;
  int offset;

  DEVICE Source(const int*, unsigned chunk, int) : offset(chunk % CHUNKS * 16) {}

  DEVICE void read(unsigned (&channels)[4], const u8* line, int lane) const {
    unsigned pixels[4];
    Line::read(pixels, line + offset, lane);
    transpose(pixels, channels);
  }
};
#endif

// One channel's filter, in pairs of words. Bands may start at odd words, so there may be two ORDERS of pairs.
// Weights that are too large for int8 put their rest in a second set, whose words the bits of REST_c name for a lane's channel c.
struct Filter {
  static constexpr int sets = REST_0 | REST_1 | REST_2 | REST_3 ? 2 : 1;
  uint2 pairs[sets][ORDERS][PAIRS];

  // Only eight lanes hold any of the diagonal. The others read a ninth slot, of zeros.
  DEVICE void load(const uint2* filters, int number, int lane) {
    constexpr int count = sizeof pairs / sizeof(uint2);
    int slot = lane / 8 == lane % 4 ? lane / 4 : 8;
    if (Depthwise::weight_bits < 8) return unpack((const unsigned*)filters + (number * (9 * PAIRS) + slot));
    filters += number * (9 * count) + slot;
#pragma unroll
    for (int i = 0; i < count; i++) pairs[i / (ORDERS * PAIRS)][i / PAIRS % ORDERS][i % PAIRS] = filters[9 * i];
  }

  // Low-bit filters are stored in the first order only.
  DEVICE void unpack(const unsigned* nibbles) {
#pragma unroll
    for (int i = 0; i < PAIRS; i++) {
      pairs[0][0][i] = from_nibbles(nibbles[9 * i]);
      if (ORDERS > 1) pairs[0][ORDERS - 1][i] = make_uint2(i ? pairs[0][0][i - 1].y : 0, pairs[0][0][i].x);
    }
  }

  // `right` holds the words of `left`, two pixels on.
  DEVICE void apply(int (&sums)[4], const unsigned* left, const unsigned* right, int order, int c) const {
    int rest = c == 0 ? REST_0 : c == 1 ? REST_1 : c == 2 ? REST_2 : REST_3;
#pragma unroll
    for (int i = 0; i < sets * PAIRS; i++) {
      int set = i / PAIRS, unit = 2 * (i % PAIRS) - order, present = (set ? rest : (1 << UNITS) - 1) << 1 >> (unit + 1) & 3;
      if (present == 3) {
        uint2 pair = pairs[set][order][i % PAIRS];
        multiply_tiles<Depthwise::x_signed>(sums, left + unit, right + unit, pair.x, pair.y);
      } else if (present) {  // the word comes from a pair that is in registers anyway
        unit += present / 2;
        int other = ORDERS > 1 && (set || unit == UNITS - 1) ? unit % 2 == 0 : 0;
        uint2 pair = pairs[set][other][(unit + other) / 2];
        multiply_half_tiles<Depthwise::x_signed>(sums, left[unit], right[unit], (unit + other) % 2 ? pair.y : pair.x);
      }
    }
  }
};

// A lane's constants for one chunk. Large filters need many registers, so it takes its channels PASS at a time.
struct Chunk {
  const uint2* filters;
  int number;
  Source source;
  Epilogue<Depthwise, 4> epilogue;
  unsigned padding;
  Filter early[4];

  DEVICE Chunk(const int* constants, const uint2* filters, int number, int lane)
      : filters(filters), number(number), source(constants, number, lane), epilogue(constants + DEPTHWISE_WORDS, 16 * number + lane % 4 * 4) {
    padding = repeat_byte(constants[DEPTHWISE_WORDS + WORD_PADDING]);
#pragma unroll
    for (int c = 0; c < 4 * STARTS_EARLY; c++) early[c].load(filters, 4 * number + c, lane);
  }

  DEVICE void filter(u8* bands, const u8* lines, const Strip& strip, unsigned inside, int lane) const;
};

DEVICE void Chunk::filter(u8* bands, const u8* lines, const Strip& strip, unsigned inside, int lane) const {
  unsigned pixels[LINES][4], results[BANDS][4] = {};
#pragma unroll
  for (int first = 4 - PASS; first >= 0; first -= PASS) {
    Filter filter[PASS];
    unsigned left[PASS][LINES * LINE_WORDS], right[PASS][LINES * LINE_WORDS];
#pragma unroll
    for (int c = 0; c < PASS; c++) {
      if (STARTS_EARLY) filter[c] = early[first + c];
      else filter[c].load(filters, 4 * number + first + c, lane);
    }
#pragma unroll
    for (int line = 0; line < LINES; line++) {
      bool is_staged = line >= FIRST_STAGED && line < FIRST_STAGED + STAGED;
      if (is_staged && first == 4 - PASS) source.read(pixels[line], lines + (line - FIRST_STAGED) * Line::bytes, lane);
      unsigned mask = strip.has_line(line) ? inside : 0, rest = (Source::flip & mask) | (padding & ~mask);
#pragma unroll
      for (int c = 0; c < PASS; c++) {
        unsigned own = is_staged ? (pixels[line][first + c] & mask) ^ rest : padding;
#pragma unroll
        for (int word = 0; word < LINE_WORDS; word++) {
          unsigned next = is_staged && 4 * word + STRIDE <= KERNEL_WIDTH - 1 ? from_four_lanes_on(own) : own;
          left[c][line * LINE_WORDS + word] = own, right[c][line * LINE_WORDS + word] = __byte_perm(own, next, 0x5432);
          own = next;
        }
      }
      int top = line + 1 - SPAN, band = top / (STRIDE * STRIDE);
      if (top < 0 || top % (STRIDE * STRIDE)) continue;
#pragma unroll
      for (int pair = PASS - 2; pair >= 0; pair -= 2) {
        int sums[2][4];
#pragma unroll
        for (int i = 0; i < 2; i++) {
          int c = first + pair + i;
#pragma unroll
          for (int p = 0; p < 4; p++) sums[i][p] = Depthwise::adds_bias ? epilogue.copy_of_bias(c, p) : 0;
          filter[pair + i].apply(sums[i], left[pair + i] + top * LINE_WORDS, right[pair + i] + top * LINE_WORDS, top * LINE_WORDS % 2, c);
          epilogue.apply(sums[i], {c, c, c, c});
        }
#pragma unroll
        for (int p = 0; p < 4; p++) results[band][p] = saturate2<Depthwise::value_signed && !Depthwise::offset_at_end>(sums[0][p], sums[1][p], results[band][p]);
      }
#pragma unroll
      for (int p = 0; p < (first ? 0 : 4); p++)
        *(unsigned*)(bands + band * Band::bytes + p * Band::quarter) = results[band][p] ^ Depthwise::offset_at_end * 0x80808080u;
    }
  }
}

#if PROJECTS
DEVICE void finish(const u8* bands, const u8* other, u8* y, const int* constants, const Strip& strip) {
  int starts[4], rows[4];  // of the lane's pixels, and how many rows exist from there on
#pragma unroll
  for (int p = 0; p < 4; p++) {
    const Pixel pixel = strip.output(threadIdx.x % 32 / 4 * 4 + p);
    starts[p] = pixel.index(OUT_HEIGHT, OUT_WIDTH) * OUT_CHANNELS, rows[p] = pixel.exists ? OUT_HEIGHT - pixel.row : 0;
  }
  auto locate = [&](int band, int p) { return make_int2(band * STRIDE < rows[p], starts[p] + band * (STRIDE * OUT_WIDTH * OUT_CHANNELS)); };
  int count = min(BANDS, (OUT_HEIGHT - strip.row + STRIDE - 1) / STRIDE);
  project<Project, Projection, Band>(bands, count, other, y, constants + PROJECT_WORDS, constants + PROJECT_WEIGHTS, locate);
}
#else
DEVICE void finish(const u8* bands, const u8*, u8* y, const int*, const Strip& strip) {
  constexpr int pieces = (PARTS > 1 ? 16 * CHUNKS : CHANNELS) / PIECE;
  constexpr int teams = WARPS > pieces ? WARPS / pieces : 1, count = (BANDS + teams - 1) / teams;
#pragma unroll 1
  for (unsigned task = threadIdx.x; task < 32 * pieces * teams; task += THREADS) {
    int first = task / (32 * pieces) % teams * count, index = task / pieces % 32, byte = task % pieces * PIECE;
    int channel = 16 * strip.first_chunk + byte;
    const Pixel pixel = strip.output(index);
    if (!pixel.exists || channel >= CHANNELS) continue;
    int start = (pixel.index(OUT_HEIGHT, OUT_WIDTH) + first * STRIDE * OUT_WIDTH) * CHANNELS;
#pragma unroll
    for (int i = 0; i < count; i++) {
      unsigned words[PIECE / 4];
      if (first + i >= BANDS || pixel.row + (first + i) * STRIDE >= OUT_HEIGHT) break;
      load_piece<PIECE>(words, 0, bands + (first + i) * Band::bytes + Band::pixel(index) + byte, true, 0);
      int down = i * STRIDE * OUT_WIDTH * CHANNELS;
      store_piece<PIECE>(words, 0, SLOT_RUN == SLOT_PITCH ? y + (start + channel) + down : y + (slotted(start + down) + channel));
    }
  }
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    block(const u8* x, const u8* other, u8* y, const int* __restrict__ constants, int samples, const uint2* __restrict__ filters) {
  unsigned lane = threadIdx.x % 32, inside = 0;
  u8 *bands = (u8*)shared_memory(), *lines = bands + BANDS * Band::bytes;
  const Strip strip(samples * IMAGES);
#pragma unroll
  for (int p = 0; p < 4; p++) inside |= strip.input(lane / 4 * 4 + p).exists ? 255u << 8 * p : 0;
  int warp = threadIdx.x / 32, count = min(CHUNKS, (CHANNELS + 15) / 16 - strip.first_chunk);
  auto filter = [&](const Chunk& chunk, int index) {
    chunk.filter(bands + lane / 4 * Band::pitch + 16 * index + lane % 4 * 4, lines, strip, inside, lane);
  };
#if STARTS_EARLY  // a warp has one chunk, and fetches its constants while the kernel before still runs
  const Chunk chunk(constants, filters, strip.first_chunk + min(warp, count - 1), lane);
#endif
  wait_for_input();

  stage(lines, x, constants, strip);
  __syncthreads();
#if STARTS_EARLY
  if (warp < count) filter(chunk, warp);
#else
#pragma unroll 1
  for (int index = warp; index < count; index += WARPS) filter(Chunk(constants, filters, strip.first_chunk + index, lane), index);
#endif
  __syncthreads();
  finish(bands, other, y, constants, strip);
}
