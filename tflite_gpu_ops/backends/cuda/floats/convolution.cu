// A float convolution on Hopper's wgmma, which takes images and weights as they lie: NCHW or NHWC, OIHW or OHWI.
// A unit is 16 bytes of channels. A tile's patch goes through registers into shared memory, unit by unit, and each tap
// reads it there at an offset. So an NCHW image is gathered once for all taps, and needs no alignment.
// Weights are copied as they lie, and each thread picks its own factors from them.
// The SPLITS warpgroups of CLUSTER blocks take the slices of the input's channels in turn. One multiplies while another loads.
constexpr int PER_UNIT = 16 / ELEMENT, DEPTH = UNITS * PER_UNIT, TAPS = KERNEL_HEIGHT * KERNEL_WIDTH, FILTERS = 64 * ROWS;
constexpr int SHARERS = CLUSTER * SPLITS;  // of a tile
constexpr int PARTS = ELEMENT == 4 ? 2 : 1;  // of a factor
constexpr int BY_CHANNEL = OUTPUT_IS_NCHW ? TILE + 8 : 1, BY_POSITION = OUTPUT_IS_NCHW ? 1 : FILTERS + 4;

typedef float Sums[ROWS][TILE / 2];

union Shared {
  struct {
    uint4 patches[BUFFERS][PARTS][UNITS][PATCH_PITCH];
    unsigned filters[FILTERS][FILTER_PITCH * 4];
  };
  float results[OUTPUT_IS_NCHW ? FILTERS * BY_CHANNEL : TILE * BY_POSITION];
};
static_assert(SPLITS * sizeof(Shared) == SHARED_BYTES);

struct Tile {
  unsigned filter, group, position, images;

  DEVICE Tile(unsigned index, int samples)
      : filter(index % CHUNKS * FILTERS), group(index / CHUNKS % GROUPS), position(index / (CHUNKS * GROUPS) * TILE), images(samples) {}

  DEVICE bool has(unsigned row) const { return GROUP_OUTPUTS % FILTERS == 0 || filter + row < GROUP_OUTPUTS; }
  DEVICE unsigned channel(unsigned row) const { return group * GROUP_OUTPUTS + filter + row; }
};

// What tensor cores drop of a float32. It has the number's sign and is zero only with it, so infinities survive the products.
DEVICE unsigned low_part(unsigned word) {
  float whole = __int_as_float(word), size = fmaxf(fabsf(whole - __int_as_float(word & ~0x1fff)), fabsf(whole) * 0x1p-26f);
  return __float_as_int(size) | (word & 0x80000000);
}

// A thread moves one unit of PASSES cells. Neighbouring lanes read neighbouring addresses.
struct Patch {
  static constexpr int LANES = 128 / UNITS, PASSES = (CELLS + LANES - 1) / LANES, WORDS = INPUT_IS_NCHW ? PER_UNIT : 4;
  int offsets[PASSES];  // -1 in the padding
  unsigned loaded[PASSES][WORDS] = {};

  static DEVICE unsigned unit() { return INPUT_IS_NCHW ? threadIdx.x % 128 / LANES : threadIdx.x % UNITS; }
  static DEVICE unsigned cell(int pass) { return pass * LANES + (INPUT_IS_NCHW ? threadIdx.x % LANES : threadIdx.x % 128 / UNITS); }

  DEVICE Patch(const Tile& tile) {
    constexpr int firsts[] = RUN_FIRSTS, shifts[] = RUN_SHIFTS, downs[] = RUN_DOWNS, rights[] = RUN_RIGHTS;
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      int shift = 0, down = 0, right = 0;
#pragma unroll
      for (int run = 0; run < RUNS; run++)
        if (cell(pass) >= firsts[run]) shift = shifts[run], down = downs[run], right = rights[run];
      Position at(tile.position + cell(pass) + shift + 2 * PITCH_X * PITCH_Y);  // a patch may start before the first image
      unsigned image = at.image - 2, line = at.line * STRIDE_Y + down, column = at.column * STRIDE_X + right;
      bool is_inside = cell(pass) < READ_CELLS && image < tile.images && line < HEIGHT && column < WIDTH;
      offsets[pass] = is_inside ? int(image * (CHANNELS * HEIGHT * WIDTH) + (line * WIDTH + column) * (INPUT_IS_NCHW ? 1 : CHANNELS)) : -1;
    }
  }

  DEVICE void load(const Value* x, const Tile& tile, unsigned slice) {
    unsigned channel = slice * DEPTH + unit() * PER_UNIT;
    x += (tile.group * GROUP_INPUTS + channel) * (INPUT_IS_NCHW ? HEIGHT * WIDTH : 1);
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      if (offsets[pass] < 0) continue;
      const Value* from = x + (unsigned)offsets[pass];
      auto exists = [&](int i) { return GROUP_INPUTS % DEPTH == 0 || channel + i < GROUP_INPUTS; };
      if (!INPUT_IS_NCHW) load_piece<16>(loaded[pass], 0, (const u8*)from, exists(0), 0);
#pragma unroll
      for (int i = 0; i < (INPUT_IS_NCHW ? PER_UNIT : 0); i++) loaded[pass][i] = exists(i) ? from[i * (HEIGHT * WIDTH)] : 0;
    }
  }

  DEVICE void store(uint4 (&parts)[PARTS][UNITS][PATCH_PITCH]) const {
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      if (cell(pass) >= CELLS) break;
      unsigned words[4];
#pragma unroll
      for (int i = 0; i < 4; i++) words[i] = WORDS == 4 ? loaded[pass][i] : __byte_perm(loaded[pass][2 * i % WORDS], loaded[pass][(2 * i + 1) % WORDS], 0x5410);
      store_piece<16>(words, 0, (u8*)&parts[0][unit()][cell(pass)]);
      if (PARTS == 2) parts[PARTS - 1][unit()][cell(pass)] = make_uint4(low_part(words[0]), low_part(words[1]), low_part(words[2]), low_part(words[3]));
    }
  }
};

// Each warp copies the filters that it multiplies. A slice of one is a single stretch in OIHW, and one for each tap in OHWI.
DEVICE void fetch_filters(Shared& shared, const Value* weights, const Tile& tile, unsigned slice) {
  constexpr int STRETCHES = IS_OIHW ? 1 : TAPS, BYTES = TAPS * UNITS * 16 / STRETCHES, WHOLE = TAPS * GROUP_INPUTS * ELEMENT / STRETCHES;
  constexpr int PIECES = BYTES / FILTER_PIECE, ACROSS = PIECES > 4 ? 8 : PIECES > 2 ? 4 : 2;
  const unsigned first = threadIdx.x % ACROSS * FILTER_PIECE;
#pragma unroll
  for (int down = 0; down < 16 * ROWS; down += 32 / ACROSS) {
    unsigned row = down / 16 * 64 + threadIdx.x % 128 / 32 * 16 + down % 16 + threadIdx.x % 32 / ACROSS;
    if (!tile.has(row)) break;  // whatever a spare row holds, its results are dropped
    const u8* from = (const u8*)(weights + tile.channel(row) * (TAPS * GROUP_INPUTS)) + (slice * BYTES + first);
    u8* to = (u8*)shared.filters[row] + first;
#pragma unroll
    for (int stretch = 0; stretch < STRETCHES; stretch++)
#pragma unroll
      for (int at = 0; at < BYTES; at += ACROSS * FILTER_PIECE) {
        if (PIECES % ACROSS && first + at >= BYTES) break;
        typedef Piece<FILTER_PIECE>::type Type;
        const u8* piece = from + stretch * WHOLE + at;
        Type* place = (Type*)(to + stretch * BYTES + at);
        bool exists = WHOLE % BYTES == 0 || slice * BYTES + first + at < WHOLE;
        if constexpr (FILTER_PIECE == 2) *place = exists ? *(const Type*)piece : Type();
        else if (exists) copy_async<FILTER_PIECE == 2 ? 4 : FILTER_PIECE>(place, piece);
        else *place = Type();
      }
  }
}

// The thread's word of a filter's unit at a tap.
DEVICE unsigned factor(const unsigned* filter, int tap, int unit) {
  unsigned word = 4 * unit + threadIdx.x % 4;
  if (tap == TAPS) return 0;
  if (!IS_OIHW) return filter[tap * UNITS * 4 + word];
  if (ELEMENT == 4) return filter[word * TAPS + tap];
  const unsigned* pair = filter + word * TAPS;  // both channels, one after the other
  return __byte_perm(pair[tap / 2], pair[(TAPS + tap) / 2], (tap % 2 ? 0x32 : 0x10) | ((TAPS + tap) % 2 ? 0x7600 : 0x5400));
}

// One slice, in rounds of as many steps as have registers. `fetch_next` starts once the filters have been read.
// Tensor cores round toward zero. So in float32 they sum one round at a time, and its small products come first.
template <class Fetch>
DEVICE void multiply(Sums& sums, Sums& totals, const Shared& shared, unsigned buffer, bool adds, Fetch fetch_next) {
  constexpr int taps[] = HALF_STEP_TAPS, units[] = HALF_STEP_UNITS;
  constexpr unsigned fields[] = STEP_FIELDS;
  const unsigned* own = shared.filters[threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4];
#pragma unroll
  for (int first = 0; first < STEPS; first += ROUND) {
    if (PARTS == 1 && first) finish_products(sums);
    unsigned factors[ROUND][ROWS][PARTS][4];
#pragma unroll
    for (int step = first; step < first + ROUND && step < STEPS; step++)
#pragma unroll
      for (int i = 0; i < 4 * ROWS; i++) {
        auto& parts = factors[step - first][i / 4];
        int half = 2 * step + i % 4 / 2;
        parts[0][i % 4] = factor(own + (i / 4 * 64 + i % 2 * 8) * (FILTER_PITCH * 4), taps[half], units[half]);
        if (PARTS == 2) parts[PARTS - 1][i % 4] = low_part(parts[0][i % 4]);
        settle(parts[PARTS - 1][i % 4]);
      }
    if (first + ROUND >= STEPS) __syncwarp(), fetch_next();
    begin_products();
#pragma unroll
    for (int term = 2 * PARTS - 2; term >= 0; term--)
#pragma unroll
      for (int step = first; step < first + ROUND && step < STEPS; step++)
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
          auto pixels = descriptor<16>((const u8*)shared.patches[buffer], fields[step] + term / 2 * UNITS * PATCH_PITCH);
          start_product(sums[i], factors[step - first][i][term % 2], pixels, PARTS == 1 ? adds || step : step > first || term < 2);
        }
    commit_products();
    if (PARTS == 2) finish_products(sums);
#pragma unroll
    for (int i = 0; i < (PARTS == 2 ? ROWS * TILE / 2 : 0); i++) totals[i / (TILE / 2)][i % (TILE / 2)] += sums[i / (TILE / 2)][i % (TILE / 2)];
  }
}

template <int LOW, int HIGH>
DEVICE float clamped(float x) {
  if (LOW != (int)0xff800000 && x < __int_as_float(LOW)) x = __int_as_float(LOW);
  return HIGH != 0x7f800000 && x > __int_as_float(HIGH) ? __int_as_float(HIGH) : x;
}

// Adds the warpgroups' results in a fixed order. Neighbouring lanes write neighbouring addresses.
template <class Tail>
DEVICE void store_results(const Shared* all, const Tile& tile, const Value* residual, Value* y, Tail tail) {
  constexpr int RUN = OUTPUT_IS_NCHW ? 1 : 4, PLACES = OUT_HEIGHT * OUT_WIDTH;
  constexpr int POSITION_STEP = OUTPUT_IS_NCHW ? 32 : 8 * SHARERS, ROW_STEP = OUTPUT_IS_NCHW ? 4 * SHARERS : 64, COUNT = FILTERS / ROW_STEP;
  struct alignas(RUN * ELEMENT) Values { Value at[RUN]; };
  struct alignas(RUN * 4) Floats { float at[RUN]; };
  const unsigned thread = blockIdx.x % CLUSTER * THREADS + threadIdx.x;
  const unsigned row = OUTPUT_IS_NCHW ? thread / 32 : thread % 16 * RUN, channel = tile.channel(row);
#pragma unroll(COUNT * RUN < 16 ? 4 : 1)
  for (int start = 0; start < TILE; start += POSITION_STEP) {
    unsigned position = start + (OUTPUT_IS_NCHW ? thread % 32 : thread / 16);
    Position at(tile.position + position);
    if (position >= TILE || at.image >= tile.images || at.line >= OUT_HEIGHT || at.column >= OUT_WIDTH) continue;
    unsigned pixel = at.line * OUT_WIDTH + at.column;
    unsigned offset = at.image * (OUT_CHANNELS * PLACES) + (OUTPUT_IS_NCHW ? channel * PLACES + pixel : pixel * OUT_CHANNELS + channel);
    constexpr int APART = ROW_STEP * (OUTPUT_IS_NCHW ? PLACES : 1);
    Values others[COUNT] = {};
#pragma unroll
    for (int i = 0; i < (HAS_RESIDUAL ? COUNT : 0); i++)
      if (tile.has(row + i * ROW_STEP)) others[i] = *(const Values*)(residual + offset + i * APART);
    Floats parts[COUNT][SHARERS];
#pragma unroll
    for (int i = 0; i < COUNT * SHARERS; i++) {
      const float* own = &all[i % SPLITS].results[(row + i / SHARERS * ROW_STEP) * BY_CHANNEL + position * BY_POSITION];
      parts[i / SHARERS][i % SHARERS] = *(const Floats*)in_block(own, i % SHARERS / SPLITS);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      Values values;
#pragma unroll
      for (int k = 0; k < RUN; k++) {
        float value = parts[i][0].at[k];
#pragma unroll
        for (int split = 1; split < SHARERS; split++) value += parts[i][split].at[k];
        if (HAS_RESIDUAL) value += widened(others[i].at[k]);
        values.at[k] = narrowed(tail(clamped<LOW_BITS, HIGH_BITS>(value)));
      }
      if (tile.has(row + i * ROW_STEP)) *(Values*)(y + offset + i * APART) = values;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) IN_CLUSTERS
    convolution(const Value* x, const Value* weights, const Value* bias, const Value* residual, Value* y, int samples PARAMETERS) {
  Shared* all = (Shared*)aligned_shared_memory();
  const unsigned split = SPLITS == 1 ? 0 : warpgroup_index(), row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  Shared& shared = all[split];
  const Tile tile(blockIdx.x / CLUSTER, samples);
  const unsigned first = blockIdx.x % CLUSTER * SPLITS + split;
  Patch patch(tile);
  auto fetch = [&](unsigned slice) {
    patch.load(x, tile, slice);
    fetch_filters(shared, weights, tile, slice);
  };
  wait_for_input();
  fetch(first);

  Sums sums, totals = {};
  float biases[ROWS][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * ROWS; i++) {
    unsigned own = row + i / 2 * 64 + i % 2 * 8;
    if (HAS_BIAS && first == 0 && tile.has(own)) biases[i / 2][i % 2] = widened(bias[tile.channel(own)]);
  }
  unsigned slice = first, buffer = 0;
#pragma unroll 1
  do {
    patch.store(shared.patches[buffer]);
    wait_for_copies();
    fence_async_proxy();
    if (PARTS == 1 && BUFFERS > 1) finish_products(sums);
    sync_warpgroup(split);
    multiply(sums, totals, shared, buffer, slice != first, [&] { if (BUFFERS > 1 && slice + SHARERS < SLICES) fetch(slice + SHARERS); });
    slice += SHARERS, buffer ^= 1;
  } while (BUFFERS > 1 && slice < SLICES);
  finish_products(sums);
  sync_warpgroup(split);

#pragma unroll
  for (int i = 0; i < ROWS; i++)
#pragma unroll
    for (int k = 0; k < TILE / 2; k++) {
      unsigned place = (row + 64 * i + k / 2 % 2 * 8) * BY_CHANNEL + (k / 4 * 8 + threadIdx.x % 4 * 2 + k % 2) * BY_POSITION;
      shared.results[place] = (PARTS == 2 ? totals : sums)[i][k] + biases[i][k / 2 % 2];
    }
  sync_cluster();
  store_results(all, tile, residual, y, [&](float accumulator) TAIL);
  if (CLUSTER > 1) sync_cluster();  // others may still read this block's results
}
