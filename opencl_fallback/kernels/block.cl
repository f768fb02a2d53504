// An inverted residual block in one launch. A work group computes a tile of TILE_HEIGHT by TILE_WIDTH pixels.
//
// It stages the patch of input that the tile needs. Then, for CHUNK slices at a time, it expands the patch and filters
// that into `filtered`, which it finally projects. With no expanding layer it filters the input where that lies.
// A word is a slice: four channels, a byte each. Shapes are macros here, since so much is indexing.

#define PATCH (PATCH_HEIGHT * PATCH_WIDTH)
#define TILE (TILE_HEIGHT * TILE_WIDTH)
#define OUT_SLICES ((OUT_CHANNELS + 3) / 4)
#define DIVIDED_UP(dividend, divisor) (((dividend) + (divisor) - 1) / (divisor))
#define EACH_TASK(task, count) _Pragma("unroll 1") for (uint task = get_local_id(0); task < (count); task += THREADS)
#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED(count) PRAGMA(unroll count)

// The epilogue of an inner layer, for one slice. It holds the usual rows, so that a thread loads them only once.
typedef struct {
  Epilogue e;
  int channel;
  int4 bias, multiplier, shift;
  long4 wide;
} Inner;

INLINE Inner inner_epilogue(Source words, int row_length, int slice) {
  const Epilogue e = {0, 0, words, row_length, (float4)(0), {0}};
  const int channel = 4 * slice;
  return (Inner){e, channel, row(&e, ROW_BIAS, channel), row(&e, ROW_MULTIPLIER, channel), row(&e, ROW_SHIFT, channel),
                 wide_row(&e, channel)};
}

#define INNER_WORD(LAYER, index) load_i32(constants, LAYER##_WORDS + index)
#define INNER_EPILOGUE(LAYER, slice) inner_epilogue(constants + 4 * LAYER##_WORDS, LAYER##_ROW_LENGTH, slice)
#define INNER_FORM(LAYER) LAYER##_SCALING, LAYER##_ADDS_BIAS, LAYER##_ROUNDS_NEGATIVES, LAYER##_CLAMPS, LAYER##_LOOKS_UP

// Where the compiler knows a sign, it takes three instructions for this one.
INLINE int high_multiply_add(int a, int b, long addend) {
#if IS_PTX
  __asm__("{ .reg .s32 low; mad.lo.cc.s32 low, %1, %2, %3; madc.hi.s32 %0, %1, %2, %4; }"
          : "=r"(a) : "r"(a), "r"(b), "r"((int)addend), "r"((int)(addend >> 32)));
  return a;
#else
  return ((long)a * b + addend) >> 32;
#endif
}

// An inner layer scales in either form of fixed point, or else as the last layer does.
INLINE uint requantized(const Inner* inner, int4 a, int scaling, bool adds_bias, bool rounds_negatives, bool clamps,
                        bool looks_up) {
  const Epilogue* e = &inner->e;
  if (adds_bias) a = wrapping_sum(a, inner->bias);
  if (scaling == SCALING_HIGH_WORD) {
    const long4 addend = inner->wide + convert_long4(a & (rounds_negatives ? INT_MIN : 0));
#define HIGH(lane) high_multiply_add(a.lane, inner->multiplier.lane, addend.lane)
    a = (int4)(HIGH(x), HIGH(y), HIGH(z), HIGH(w)) >> inner->shift;
  } else if (scaling == SCALING_FIXED_POINT) {
    a = wrapping_sum(fixed_point(e, a, inner->channel), row(e, ROW_ZERO_POINT, inner->channel));
  } else {
    a = scaled(e, a, inner->channel);
  }
  if (!clamps && !looks_up) return saturated_word(a);
  a = bounded(a, word(e, WORD_LOW), word(e, WORD_HIGH));
  return as_word(looks_up ? look_up(e, WORD_TABLE, a) : a);
}

// `count` is 1, 2 or 4, and the words are aligned to it.
INLINE uint4 local_words(local const uint* p, int count) {
  if (count == 4) return *(local const uint4*)p;
  return count == 2 ? (uint4)(*(local const uint2*)p, 0, 0) : (uint4)(*p);
}

INLINE uint lane(uint4 words, int i) { return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w; }

#if EXPANDS
// Each pixel of the patch gets the bytes that the expanding layer multiplies for it.
INLINE void stage(local uint* staged, Source image, Source constants, int top, int left) {
#if IS_POINTWISE
  EACH_TASK(task, PATCH * (IN_SLICES / IN_STEP)) {
    const uint pixel = task / (IN_SLICES / IN_STEP), slice = task % (IN_SLICES / IN_STEP) * IN_STEP;
    const int at = ((top + pixel / PATCH_WIDTH) * WIDTH + left + pixel % PATCH_WIDTH) * IN_SLICES + slice;
    global const uint* from = (global const uint*)image + at;
    local uint* to = staged + pixel * IN_PITCH + slice;
    if (IN_STEP == 4) *(local uint4*)to = *(global const uint4*)from;
    if (IN_STEP == 2) *(local uint2*)to = *(global const uint2*)from;
    if (IN_STEP == 1) *to = *from;
  }
#else
  EACH_TASK(pixel, PATCH) {
    const int first_y = (top + pixel / PATCH_WIDTH) * IN_STRIDE_Y - IN_PAD_TOP;
    const int first_x = (left + pixel % PATCH_WIDTH) * IN_STRIDE_X - IN_PAD_LEFT;
    Source corner = image + (first_y * IN_WIDTH + first_x) * IN_CHANNELS;
    const uint padding = INNER_WORD(EXPAND, WORD_PADDING) & 255;
    uint words[IN_SLICES];
    REPEAT(slice, IN_SLICES) words[slice] = 0;
    REPEAT(tap, IN_KERNEL_HEIGHT * IN_KERNEL_WIDTH) {
      const int down = tap / IN_KERNEL_WIDTH * IN_DILATION_Y, across = tap % IN_KERNEL_WIDTH * IN_DILATION_X;
      const bool is_inside = within(first_y + down, IN_HEIGHT) && within(first_x + across, IN_WIDTH);
      REPEAT(c, IN_CHANNELS) {
        const uint byte = is_inside ? corner[(down * IN_WIDTH + across) * IN_CHANNELS + c] : padding;
        words[(tap * IN_CHANNELS + c) / 4] |= byte << ((tap * IN_CHANNELS + c) % 4 * 8);
      }
    }
    REPEAT(slice, IN_SLICES) staged[pixel * IN_PITCH + slice] = words[slice];
  }
#endif
}

// What the weights' offset adds to every sum of a pixel.
INLINE void find_shares(local int* shares, local const uint* staged, Source constants) {
  EACH_TASK(pixel, PATCH) {
    int sum = 0;
    REPEAT(step, IN_SLICES / IN_STEP) {
      const uint4 x = local_words(staged + pixel * IN_PITCH + step * IN_STEP, IN_STEP);
      REPEAT(u, IN_STEP) sum = byte_dot(sum, lane(x, u), ONES);
    }
    shares[pixel] = sum * INNER_WORD(EXPAND, WORD_WEIGHT_OFFSET);
  }
}

// A thread computes one slice of EXPAND_PIXELS pixels.
INLINE void expand(local uint* expanded, local const uint* staged, local const int* shares, Source constants,
                   int first_slice) {
  const int teams = DIVIDED_UP(PATCH, EXPAND_PIXELS);
  EACH_TASK(task, teams * CHUNK) {
    const uint team = task / CHUNK, slice = task % CHUNK;
    global const uint4* weights = (global const uint4*)(constants + 4 * EXPAND_WEIGHTS) + first_slice + slice;
    int4 sums[EXPAND_PIXELS];
    int pixels[EXPAND_PIXELS];
    REPEAT(p, EXPAND_PIXELS) {
      pixels[p] = (p + 1) * teams <= PATCH ? team + p * teams : min((int)team + p * teams, PATCH - 1);
      sums[p] = EXPAND_HAS_OFFSET ? shares[pixels[p]] : 0;
    }
    UNROLLED(EXPAND_UNROLL) for (int k = 0; k < IN_SLICES; k += IN_STEP) {
      uint4 w[IN_STEP];
      REPEAT(u, IN_STEP) w[u] = weights[(k + u) * SLICES];
      REPEAT(p, EXPAND_PIXELS) {
        const uint4 x = local_words(staged + pixels[p] * IN_PITCH + k, IN_STEP);
        REPEAT(u, IN_STEP) sums[p] = byte_dots(sums[p], lane(x, u), w[u]);
      }
    }
    const Inner e = INNER_EPILOGUE(EXPAND, first_slice + slice);
    uint results[EXPAND_PIXELS];
    REPEAT(p, EXPAND_PIXELS) results[p] = requantized(&e, sums[p], INNER_FORM(EXPAND));
    REPEAT(p, EXPAND_PIXELS) {
      if ((p + 1) * teams <= PATCH || team + p * teams < PATCH) expanded[task + p * teams * CHUNK] = results[p];
    }
  }
}

typedef local const uint* Expanded;
#define EXPANDED_WIDTH PATCH_WIDTH
#else
typedef global const uint* Expanded;
#define EXPANDED_WIDTH WIDTH
#endif

#define QUADS DIVIDED_UP(KERNEL_WIDTH, 4)
#define LINES ((STRIP - 1) * STRIDE_Y + (KERNEL_HEIGHT - 1) * DILATION_Y + 1)

// Four slices become a word for each channel. The bytes of those after the first `count` are arbitrary.
INLINE uint4 transposed(const uint* slices, int count) {
  if (count == 1) return (uint4)(slices[0]) >> (uint4)(0, 8, 16, 24);
  const uint low = permuted(slices[0], slices[1], 0x5140), high = permuted(slices[0], slices[1], 0x7362);
  if (count <= 3) {
    return (uint4)(permuted(low, slices[2], 0x410), permuted(low, slices[2], 0x532),
                   permuted(high, slices[2], 0x610), permuted(high, slices[2], 0x732));
  }
  const uint next_low = permuted(slices[2], slices[3], 0x5140), next_high = permuted(slices[2], slices[3], 0x7362);
  return (uint4)(permuted(low, next_low, 0x5410), permuted(low, next_low, 0x7632),
                 permuted(high, next_high, 0x5410), permuted(high, next_high, 0x7632));
}

INLINE int4 lane_dots(int4 sum, uint4 x, uint4 w) {
  return (int4)(byte_dot(sum.x, x.x, w.x), byte_dot(sum.y, x.y, w.y), byte_dot(sum.z, x.z, w.z),
                byte_dot(sum.w, x.w, w.w));
}

// A thread computes one slice in STRIP rows of a column. The tile's first tap is at `top` and `left` in the image,
// and `origin` is the index that the image's first pixel would have in `expanded`. Four taps of a line are one
// byte product, and `excess` is what a line's products have too much because of the weights' offset.
INLINE void filter(local uint* filtered, Expanded expanded, int origin, Source constants, int first_slice,
                   int top, int left) {
  const uint padding = (INNER_WORD(FILTER, WORD_PADDING) & 255) * ONES;
  const uint offsets = (-INNER_WORD(FILTER, WORD_WEIGHT_OFFSET) & 255) * ONES;  // negated, since 128 is no int8
  EACH_TASK(task, TILE / STRIP * CHUNK) {
    const uint slice = task % CHUNK, column = task / CHUNK % TILE_WIDTH, first_row = task / CHUNK / TILE_WIDTH * STRIP;
    const int first_y = top + first_row * STRIDE_Y, first_x = left + column * STRIDE_X;
    const int corner = origin + (first_y * EXPANDED_WIDTH + first_x) * CHUNK + slice;
    global const uint4* weights = (global const uint4*)(constants + 4 * FILTER_WEIGHTS) + first_slice + slice;
    const Inner e = INNER_EPILOGUE(FILTER, first_slice + slice);
    uint4 w[KERNEL_HEIGHT * QUADS], x[LINES][QUADS];
    int4 excess[LINES];
    uint results[STRIP];
    REPEAT(i, KERNEL_HEIGHT * QUADS) w[i] = weights[i * SLICES];
    REPEAT(line, LINES) {
      excess[line] = 0;
      REPEAT(quad, QUADS) {
        uint taps[4];
        REPEAT(i, 4) {
          const int across = min(4 * quad + i, KERNEL_WIDTH - 1) * DILATION_X;
          const bool is_inside = within(first_y + line, HEIGHT) & within(first_x + across, WIDTH);
          const int at = corner + (line * EXPANDED_WIDTH + across) * CHUNK;
          taps[i] = is_inside ? expanded[at] : padding;
        }
        const int count = KERNEL_WIDTH - 4 * quad < 4 ? KERNEL_WIDTH - 4 * quad : 4;
        x[line][quad] = transposed(taps, count);
        if (FILTER_HAS_OFFSET)
          excess[line] = lane_dots(excess[line], x[line][quad], (uint4)(offsets >> 8 * (4 - count)));
      }
      const int first_line = line - (KERNEL_HEIGHT - 1) * DILATION_Y;
      if (first_line < 0 || first_line % STRIDE_Y) continue;
      int4 sum = 0;
      REPEAT(tap_y, KERNEL_HEIGHT) sum -= excess[first_line + tap_y * DILATION_Y];
      REPEAT(i, KERNEL_HEIGHT * QUADS) sum = lane_dots(sum, x[first_line + i / QUADS * DILATION_Y][i % QUADS], w[i]);
      results[first_line / STRIDE_Y] = requantized(&e, sum, INNER_FORM(FILTER));
    }
    REPEAT(r, STRIP) filtered[((first_row + r) * TILE_WIDTH + column) * PITCH + first_slice + slice] = results[r];
  }
}

INLINE void finish_pixel(const Epilogue* e, int4 sum, uint pixel, uint slice, int image, int top, int left) {
  const int y = top + pixel / TILE_WIDTH, x = left + pixel % TILE_WIDTH;
  const int at = ((image * OUT_HEIGHT + y) * OUT_WIDTH + x) * OUT_CHANNELS + 4 * slice;
  if ((OUT_HEIGHT % TILE_HEIGHT == 0 || y < OUT_HEIGHT) && (OUT_WIDTH % TILE_WIDTH == 0 || x < OUT_WIDTH))
    finish_slice(e, sum, 4 * slice, at, OUT_CHANNELS - 4 * slice);
}

// A thread computes PROJECT_SLICES slices of PROJECT_PIXELS pixels. SPLITS threads share their depth, and add their
// parts to `totals`.
INLINE void project(const Epilogue* e, local const uint* filtered, local int* totals, Source constants,
                    int image, int top, int left) {
  const int teams = DIVIDED_UP(TILE, PROJECT_PIXELS), lanes = DIVIDED_UP(OUT_SLICES, PROJECT_SLICES);
  const int offset = word(e, WORD_WEIGHT_OFFSET);
  EACH_TASK(task, SPLITS * teams * lanes) {
    const uint slice = task % lanes, team = task / lanes % teams, split = SPLITS > 1 ? task / lanes / teams : 0;
    global const uint4* weights = (global const uint4*)(constants + 4 * PROJECT_WEIGHTS) + slice;
    int4 sums[PROJECT_PIXELS][PROJECT_SLICES];
    int pixels[PROJECT_PIXELS], x_sums[PROJECT_PIXELS];
    REPEAT(p, PROJECT_PIXELS) {
      pixels[p] = (p + 1) * teams <= TILE ? team + p * teams : min((int)team + p * teams, TILE - 1);
      x_sums[p] = 0;
      REPEAT(g, PROJECT_SLICES) sums[p][g] = 0;
    }
    UNROLLED(PROJECT_UNROLL) for (int turn = 0; turn < SLICES / STEP / SPLITS; turn++) {
      const int k = (turn * SPLITS + split) * STEP;
      uint4 x[PROJECT_PIXELS];
      REPEAT(p, PROJECT_PIXELS) x[p] = local_words(filtered + pixels[p] * PITCH + k, STEP);
      REPEAT(u, STEP) {
        REPEAT(g, PROJECT_SLICES) {
          const uint4 w = weights[(k + u) * PADDED_OUT_SLICES + g * lanes];
          REPEAT(p, PROJECT_PIXELS) sums[p][g] = byte_dots(sums[p][g], lane(x[p], u), w);
        }
        if (PROJECT_HAS_OFFSET) REPEAT(p, PROJECT_PIXELS) x_sums[p] = byte_dot(x_sums[p], lane(x[p], u), ONES);
      }
    }
    REPEAT(g, PROJECT_SLICES) REPEAT(p, PROJECT_PIXELS) {
      const int4 sum = wrapping_sum(sums[p][g], (int4)(x_sums[p] * offset));
      const uint pixel = team + p * teams, own = slice + g * lanes;
      if (((p + 1) * teams > TILE && pixel >= TILE) || ((g + 1) * lanes > OUT_SLICES && own >= OUT_SLICES)) continue;
      if (SPLITS == 1) finish_pixel(e, sum, pixel, own, image, top, left);
      else REPEAT(c, 4) atomic_add(totals + (c * TILE + pixel) * OUT_SLICES + own, as_int(lane(as_uint4(sum), c)));
    }
  }
}

__attribute__((reqd_work_group_size(THREADS, 1, 1))) kernel void run(INPUT(x), INPUT(constants), EPILOGUE) {
  OPEN_EPILOGUE;
  local uint4 memory[LOCAL_WORDS / 4];
  local uint* filtered = (local uint*)memory;
  local uint* spare = filtered + SPARE_START;
  int image = get_group_id(0);
  const int out_left = next_digit(&image, DIVIDED_UP(OUT_WIDTH, TILE_WIDTH)) * TILE_WIDTH;
  const int out_top = next_digit(&image, DIVIDED_UP(OUT_HEIGHT, TILE_HEIGHT)) * TILE_HEIGHT;
  const int top = out_top * STRIDE_Y - PAD_TOP, left = out_left * STRIDE_X - PAD_LEFT;

#if EXPANDS
  // The patch holds no padding, so at a border it moves into the image.
  const int patch_top = clamp(top, 0, HEIGHT - PATCH_HEIGHT), patch_left = clamp(left, 0, WIDTH - PATCH_WIDTH);
  local uint* expanded = spare + PATCH * IN_PITCH;
  local int* shares = (local int*)expanded + PATCH * CHUNK;
  stage(spare, AT(x) + image * (IN_HEIGHT * IN_WIDTH * IN_CHANNELS), AT(constants), patch_top, patch_left);
  barrier(CLK_LOCAL_MEM_FENCE);
#if EXPAND_HAS_OFFSET
  find_shares(shares, spare, AT(constants));
  barrier(CLK_LOCAL_MEM_FENCE);
#endif
  UNROLLED(1) for (int slice = 0; slice < SLICES; slice += CHUNK) {
    expand(expanded, spare, shares, AT(constants), slice);
    barrier(CLK_LOCAL_MEM_FENCE);
    filter(filtered, expanded, -(patch_top * PATCH_WIDTH + patch_left) * CHUNK, AT(constants), slice, top, left);
    barrier(CLK_LOCAL_MEM_FENCE);
  }
#else
  filter(filtered, (Expanded)AT(x), image * (HEIGHT * WIDTH * SLICES), AT(constants), 0, top, left);
  barrier(CLK_LOCAL_MEM_FENCE);
#endif

  local int* totals = (local int*)spare;
#if SPLITS > 1
  EACH_TASK(i, 4 * TILE * OUT_SLICES) totals[i] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
#endif
  project(&epilogue, filtered, totals, AT(constants), image, out_top, out_left);
#if SPLITS > 1
  barrier(CLK_LOCAL_MEM_FENCE);
  EACH_TASK(i, TILE * OUT_SLICES) {
    const int plane = TILE * OUT_SLICES;
    const int4 sum = (int4)(totals[i], totals[i + plane], totals[i + 2 * plane], totals[i + 3 * plane]);
    finish_pixel(&epilogue, sum, i / OUT_SLICES, i % OUT_SLICES, image, out_top, out_left);
  }
#endif
}
