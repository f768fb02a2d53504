// An integer convolution on Hopper's wgmma. A warpgroup multiplies the weights of 64 channels by a tile of TILE pixels,
// so a thread has only two channels' constants to keep.
// A block stays on its processor, keeps its channels and takes tile after tile. Its last warpgroup fills a ring of
// stages, each with a slice of the input's channels and their weights. GROUPS warpgroups form a team that shares a tile.
// TEAMS take turns at the tensor cores, so that one's epilogue runs beside another's products.
// A tile's patch of the input is copied once, and each tap reads it at an offset. patch.py has the geometry.
// Other instructions slow wgmma down even so, which is why addresses are shared among lanes.
#define STEP_BYTES (64 * 32)
#define CONSUMERS (GROUPS * TEAMS)
#define IS_DENSE (PITCH_X == OUT_WIDTH && PITCH_Y == OUT_HEIGHT)  // every position is an output

struct Shared {
  u8 patches[STAGES][PATCH_BYTES];
  u8 weights[HOLDS ? SLICES : STAGES][GROUPS][STEPS][STEP_BYTES];
  u8 weight_offsets[Layer::offsets_weights ? STEP_BYTES : 128];
  u8 results[CONSUMERS][TILE * 64];
  Barrier filled[STAGES], emptied[STAGES], turns[TEAMS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The tiles of this block.
struct Tiles {
  int images, chunk, first, stride, end;

  DEVICE Tiles(int samples) : images(samples * IMAGES), chunk(blockIdx.x % CHUNKS), first(blockIdx.x / CHUNKS * TILE) {
    stride = gridDim.x / CHUNKS * TILE, end = images * (PITCH_X * PITCH_Y);
  }
};

// wgmma's swizzle of rows of that many bytes. It goes by the address, so a matrix may start at any row.
template <int ROW>
DEVICE unsigned swizzled(unsigned offset) { return offset ^ (offset >> 3 & (ROW - 16)); }

// The address of the input's pixel at a position of a plane. Padding is copied too, from many places, since the L2
// cache would be slow to serve one to all processors.
DEVICE unsigned long long input_address(int index, int down, int right, const Tiles& tiles, const u8* x, const u8* padding) {
  Position at(index + 2 * PITCH_X * PITCH_Y);  // a patch may start before the first image
  unsigned image = at.image - 2, line = at.line * STRIDE_Y + down, column = at.column * STRIDE_X + right;
  bool is_inside = image < tiles.images && line < HEIGHT && column < WIDTH;
  unsigned scattered = (index + blockIdx.x) * 0x9e3779b1u / (unsigned)((1ull << 32) / PADDING_SPREAD) & ~127u;
  unsigned offset = is_inside ? ((image * HEIGHT + line) * WIDTH + column) * CHANNELS : scattered;
  return (unsigned long long)((is_inside ? x : padding) + offset);
}

// The result's pixel at a position, or -1 if there is none.
DEVICE int output_pixel(int index, const Tiles& tiles) {
  Position at(index);
  bool exists = index < tiles.end && at.line < OUT_HEIGHT && at.column < OUT_WIDTH;
  return exists ? (at.image * OUT_HEIGHT + at.line) * OUT_WIDTH + at.column : -1;
}

DEVICE u8* output_address(u8* y, unsigned pixel, unsigned channel) {
  if (SLOT_RUN == SLOT_PITCH) return y + channel + pixel * OUT_CHANNELS;
  if (OUT_CHANNELS % SLOT_RUN == 0) return y + slotted(channel) + pixel * (OUT_CHANNELS / SLOT_RUN * SLOT_PITCH);
  return y + slotted(pixel * OUT_CHANNELS + channel);
}

// A warpgroup moves COUNT pixels in passes. LANES neighbours move one together, and take turns to find where they are.
template <int COUNT, int LANES, class Place>
struct Passes {
  static constexpr int AT_ONCE = 128 / LANES, END = (COUNT + AT_ONCE - 1) / AT_ONCE;
  Place found[(END + LANES - 1) / LANES];

  // The thread's pixel among them all.
  static DEVICE int pixel(int pass) { return threadIdx.x % 128 / LANES + pass * AT_ONCE; }
  static DEVICE bool has(int pass) { return (pass + 1) * AT_ONCE <= COUNT || pixel(pass) < COUNT; }

  template <class Find>
  DEVICE void aim(int start, Find find) {
#pragma unroll
    for (int pass = 0; pass < END; pass += LANES) found[pass / LANES] = find(start + pixel(pass + threadIdx.x % LANES));
  }

  DEVICE Place operator[](int pass) const { return LANES == 1 ? found[pass] : from_neighbour<LANES>(found[pass / LANES], pass % LANES); }
};

DEVICE void produce(Shared& shared, const Tiles& tiles, const u8* x, const u8* weights) {
  typedef Passes<PATCH_PIXELS, DEPTH / COPY_BYTES, unsigned long long> Plane;
  constexpr int SLICE_BYTES = sizeof shared.weights[0], EARLY = SLICES < STAGES ? SLICES : STAGES;
  constexpr int downs[] = PLANE_DOWNS, rights[] = PLANE_RIGHTS;
  unsigned thread = threadIdx.x % 128;
  unsigned first_channel = tiles.chunk * (64 * GROUPS) / GROUP_OUTPUTS * GROUP_INPUTS / COPY_BYTES * COPY_BYTES;  // 0 in a dense layer
  const u8* padding = weights + CHUNKS * SLICES * SLICE_BYTES;
  auto fetch_weights = [&](int slice, int stage) {
    const u8* from = weights + (tiles.chunk * SLICES + slice) * SLICE_BYTES;
    if (thread == 0) copy_bulk(shared.weights[HOLDS ? slice : stage], from, SLICE_BYTES, &shared.filled[stage]);
  };
  for (int slice = 0; slice < EARLY; slice++) fetch_weights(slice, slice);
  wait_for_input();

  unsigned count = 0;
  for (int tile = tiles.first; tile < tiles.end; tile += tiles.stride) {
    const u8* sources[PLANES][Plane::END];
#pragma unroll
    for (int i = 0; i < PLANES; i++) {
      Plane plane;
      if (!IS_POINTWISE) plane.aim(tile + PATCH_START, [&](int index) { return input_address(index, downs[i], rights[i], tiles, x, padding); });
#pragma unroll
      for (int pass = 0; pass < Plane::END; pass++)
        sources[i][pass] = IS_POINTWISE ? x + (unsigned)min(tile + Plane::pixel(pass), tiles.end - 1) * CHANNELS : (const u8*)plane[pass];
    }
#pragma unroll 1
    for (int slice = 0; slice < SLICES; slice++, count++) {
      unsigned stage = count % STAGES, channel = first_channel + slice * DEPTH + thread * COPY_BYTES % DEPTH;
      wait_for_phase(&shared.emptied[stage], ~(count / STAGES) & 1);
      if (count >= EARLY && (!HOLDS || count < SLICES)) fetch_weights(slice, stage);
      u8* patch = shared.patches[stage] + swizzled<DEPTH>(thread * COPY_BYTES);
      if (!OVERHANGS || channel < CHANNELS) {  // whatever lies past the last channel meets weights of zero
#pragma unroll
        for (int i = 0; i < PLANES; i++)
#pragma unroll
          for (int pass = 0; pass < Plane::END; pass++)
            if (Plane::has(pass)) copy_async<COPY_BYTES>(patch + (i * PLANE_BYTES + pass * 128 * COPY_BYTES), sources[i][pass] + channel);
      }
      arrive_after_copies(&shared.filled[stage]);
    }
  }
  wait_for_copies();
}

// The products of one tile, whose first slice is number `count` of the block.
DEVICE void multiply(int (&sums)[TILE / 2], Shared& shared, unsigned count, int group, Barrier* next_turn) {
  constexpr unsigned steps[] = STEP_FIELDS, WEIGHT_FIELDS = (STEP_BYTES / 2 / 16) << 16;
  bool is_first_lane = threadIdx.x % 32 == 0;
#pragma unroll 1
  for (int slice = 0; slice < SLICES; slice++, count++) {
    int stage = count % STAGES;
    wait_for_phase(&shared.filled[stage], count / STAGES & 1);
    fence_async_proxy();
    begin_products();
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      auto weights = descriptor<16>(shared.weights[HOLDS ? slice : stage][group][0], WEIGHT_FIELDS + step * STEP_BYTES / 16);
      auto pixels = descriptor<DEPTH>(shared.patches[stage], steps[step]);
      multiply_async<Layer::x_signed>(sums, weights, pixels, slice || step);
      if (Layer::offsets_weights)
        multiply_async<Layer::x_signed>(sums, descriptor<16>(shared.weight_offsets, WEIGHT_FIELDS), pixels, true);
    }
    commit_products();
    if (SLICES > 1) wait_for_products<1>(sums);
    if (slice && is_first_lane) arrive(&shared.emptied[(count - 1) % STAGES]);
  }
  if (TEAMS > 1 && is_first_lane) arrive(next_turn);
  wait_for_products<0>(sums);
  if (is_first_lane) arrive(&shared.emptied[(count - 1) % STAGES]);
}

// Results pass through shared memory, where each pixel's 64 channels come together. A residual goes the other way.
DEVICE void consume(Shared& shared, const Tiles& tiles, int warpgroup, const u8* other, u8* y, const int* words) {
  typedef Passes<TILE, 64 / PIECE, int> Results;
  typedef Piece<PIECE>::type Bytes;
  int team = warpgroup / GROUPS, group = warpgroup % GROUPS, first_channel = (tiles.chunk * GROUPS + group) * 64;
  unsigned thread = threadIdx.x % 128, channel = first_channel + thread * PIECE % 64;
  bool has_channel = OUT_CHANNELS % (64 * GROUPS) == 0 || channel < OUT_CHANNELS;
  u8* pieces = shared.results[warpgroup] + swizzled<64>(thread * PIECE);
  u8* rows = shared.results[warpgroup] + swizzled<64>(thread % 32 * 64 + thread / 32 * 16);
  const Epilogue<Layer, 4> epilogue(words, 2 * first_channel + thread / 4 * 4);  // the thread's two channels, twice
  wait_for_input();

  unsigned turn = 0;
  for (int tile = tiles.first + team * tiles.stride; tile < tiles.end; tile += TEAMS * tiles.stride, turn++) {
    Results results;
    if (!IS_DENSE) results.aim(tile, [&](int index) { return output_pixel(index, tiles); });
    auto each_result = [&](auto visit) {
#pragma unroll
      for (int pass = 0; pass < Results::END; pass++) {
        int pixel = IS_DENSE ? tile + Results::pixel(pass) : results[pass];
        visit(pieces + pass * 128 * PIECE, (unsigned)pixel, has_channel && (IS_DENSE ? pixel < tiles.end : pixel >= 0));
      }
    };
    if (Layer::addition)
      each_result([&](u8* piece, unsigned pixel, bool exists) {
        if (Layer::shortcut_channels) {
          unsigned bytes[PIECE / 4];
          load_residual<Layer, PIECE>(bytes, 0, other, pixel * OUT_CHANNELS + channel, 0, exists);
          store_piece<PIECE>(bytes, 0, piece);
        } else if (exists) {
          copy_async<PIECE>(piece, other + channel + pixel * OUT_CHANNELS);
        }
      });
    int sums[TILE / 2];
    if (TEAMS > 1) wait_for_phase(&shared.turns[team], (turn & 1) ^ (team == 0));
    multiply(sums, shared, (turn * TEAMS + team) * SLICES, group, &shared.turns[(team + 1) % TEAMS]);

    if (Layer::addition) wait_for_copies();
    sync_warpgroup(warpgroup);
#pragma unroll
    for (int i = 0; i < TILE / 32; i++) {
      unsigned bytes[4] = {};
      if (Layer::addition) load_transposed(bytes, rows + i * 32 * 64);
#pragma unroll
      for (int j = 0; j < 4; j++) {
        int four[4];
#pragma unroll
        for (int k = 0; k < 4; k++) four[k] = wrapping_add(sums[16 * i + 4 * j + k % 2 * 2 + k / 2], epilogue.bias(k % 2));
        epilogue.apply(four, {0, 1, 0, 1}, bytes[j]);
        bytes[j] = saturate4<Layer, Layer::offset_at_end>(four);
      }
      store_transposed(bytes, rows + i * 32 * 64);
    }
    sync_warpgroup(warpgroup);
    each_result([&](const u8* piece, unsigned pixel, bool exists) {
      Bytes bytes = *(const Bytes*)piece;
      if (exists) *(Bytes*)output_address(y, pixel, channel) = bytes;
    });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    wgmma(const u8* x, const u8* other, u8* y, const int* words, int samples, const u8* weights) {
  Shared& shared = *(Shared*)aligned_shared_memory();
  if (threadIdx.x < STAGES) init_barrier(&shared.filled[threadIdx.x], 128), init_barrier(&shared.emptied[threadIdx.x], 4 * GROUPS);
  if (threadIdx.x < TEAMS) init_barrier(&shared.turns[threadIdx.x], 4 * GROUPS);
  if (Layer::offsets_weights)
    for (int i = threadIdx.x; i < STEP_BYTES / 4; i += THREADS) ((unsigned*)shared.weight_offsets)[i] = repeat_byte(words[WORD_WEIGHT_OFFSET]);
  fence_async_proxy();
  __syncthreads();
  const Tiles tiles(samples);
  int warpgroup = warpgroup_index();
  if (warpgroup == CONSUMERS) produce(shared, tiles, x, weights);
  else consume(shared, tiles, warpgroup, other, y, words);
}
