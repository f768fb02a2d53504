// The generic convolution. A thread computes BLOCK_X by BLOCK_Y pixels and a slab of BLOCK_SLICES output slices.
// It works through blocks of weights, each of which takes one input slice to one output slice.
// They are stored in slabs of STORED_SLICES, which is a multiple of BLOCK_SLICES.
//
// Bytes are multiplied as stored, by int8 weights that had `weight_offset` taken off. With constant weights the share
// of the input's zero point is in the bias.

#define PIXELS (BLOCK_X * BLOCK_Y)

#if SUMS_FLOATS
typedef float4 Slice;
typedef float16 Block;

static inline float4 multiplied(float4 sum, Slice x, Block w) {
  if (INPUTS_INNERMOST) return sum + (float4)(dot(x, w.s0123), dot(x, w.s4567), dot(x, w.s89ab), dot(x, w.scdef));
  sum = mad(w.s4567, (float4)(x.y), mad(w.s0123, (float4)(x.x), sum));
  return mad(w.scdef, (float4)(x.w), mad(w.s89ab, (float4)(x.z), sum));
}
#else
typedef uint Slice;
typedef uint4 Block;
#define multiplied byte_dots
#endif

#if CODE_BITS
#define FILTER(g, lane) (group * group_outputs + min(4 * (first_slice + (g)) + lane, group_outputs - 1))
#if X_ALIGNED
#define ROW(k, g, lane) FOUR_WEIGHTS(4 * (FILTER(g, lane) * depth + (k)), 4)
#else
#define TAP(k, g, lane) (FILTER(g, lane) * kernel_height * kernel_width + (k) / in_slices)
#define ROW(k, g, lane) \
  FOUR_WEIGHTS(TAP(k, g, lane) * group_channels + (k) % in_slices * 4, group_channels - (k) % in_slices * 4)
#endif
#define FETCHED(k, g) (Block)(ROW(k, g, 0), ROW(k, g, 1), ROW(k, g, 2), ROW(k, g, 3))
#elif STORAGE == STORAGE_FOUR_TEXTURES
#define WEIGHTS read_only image2d_t w0, read_only image2d_t w1, read_only image2d_t w2, read_only image2d_t w3
constant sampler_t nearest = NEAREST;
#if SUMS_FLOATS
#define TEXEL(image, at) read_imagef(image, nearest, at)
#else
#define TEXEL(image, at) as_word(read_imagei(image, nearest, at))
#endif
#define TEXELS(at) (Block)(TEXEL(w0, at), TEXEL(w1, at), TEXEL(w2, at), TEXEL(w3, at))
#define FETCHED(k, g) \
  TEXELS(((int2)(group * stored_slabs * STORED_SLICES + first_slice + (g), weight_matrix * depth + (k))))
#else
#if STORAGE == STORAGE_CONSTANT
#define SPACE constant
#else
#define SPACE global const
#endif
#define WEIGHTS SPACE uchar* restrict weights_buffer, uint weights_start
#if HAS_HALF_WEIGHTS
#define STORED(index) vloada_half16(first_block + (index), (SPACE half*)AT(weights))
#else
#define STORED(index) ((SPACE Block*)AT(weights))[first_block + (index)]
#endif
#if STORAGE == STORAGE_SUBGROUP
#define FETCHED(k, g) broadcast_block(AT(weights), first_block + (k) * STORED_SLICES + (g))
#else
#define FETCHED(k, g) STORED((k) * STORED_SLICES + (g))
#endif
#endif

#if STORAGE == STORAGE_LOCAL
#define BLOCK(k, g) ((local Block*)shared)[((k) - start) * BLOCK_SLICES + (g)]
#else
#define BLOCK FETCHED
#endif

#if STORAGE == STORAGE_SUBGROUP
#define FOUR_LANES(first)                                                                                  \
  sub_group_broadcast(own, first), sub_group_broadcast(own, first + 1), sub_group_broadcast(own, first + 2), \
      sub_group_broadcast(own, first + 3)

// Each lane of the sub-group fetches one part of the block.
static inline Block broadcast_block(Source weights, int index) {
#if SUMS_FLOATS
  const int at = 16 * index + get_sub_group_local_id();
  const float own = HAS_HALF_WEIGHTS ? load_f16(weights, at) : load_f32(weights, at);
  return (Block)(FOUR_LANES(0), FOUR_LANES(4), FOUR_LANES(8), FOUR_LANES(12));
#else
  const uint own = load_i32(weights, 4 * index + get_sub_group_local_id() % 4);
  return (Block)(FOUR_LANES(0));
#endif
}
#define ATTRIBUTES __attribute__((intel_reqd_sub_group_size(16)))
#else
#define ATTRIBUTES
#endif

// UNROLL slices from `at` on, of which `lanes` channels exist. A negative `at` is outside the image.
static inline void load_slices(Slice* slices, Source x, int at, int lanes, int zero_point) {
#if SUMS_FLOATS
  REPEAT(u, UNROLL) slices[u] = at < 0 ? (Slice)(0) : load_slice(X_TYPE, X_ALIGNED, x, at + 4 * u, lanes - 4 * u);
#elif X_ALIGNED
  uint4 words = (uint4)((zero_point & 255) * ONES);
  if (at >= 0 && UNROLL == 4) words = *(global const uint4*)(x + at);
  if (at >= 0 && UNROLL == 2) words.xy = *(global const uint2*)(x + at);
  if (at >= 0 && UNROLL == 1) words.x = *(global const uint*)(x + at);
  REPEAT(u, UNROLL) slices[u] = u == 0 ? words.x : u == 1 ? words.y : u == 2 ? words.z : words.w;
#else
  slices[0] = as_word(at < 0 ? zero_point & ((int4)(0, 1, 2, 3) < lanes) : gather(u8, x, at, 1, lanes));
#endif
}

// Each run of `images` images has a matrix of weights, and those repeat after `weight_matrices`. A work group stays
// within one matrix and one slab. It is a tile of pixels, or a line through them if it is one thread high. Threads
// along z share the depth of the sum.
ATTRIBUTES kernel void run(INPUT(x), WEIGHTS, INPUT(bias), EPILOGUE, WINDOW, int groups, int images, int x_step,
                           int weight_matrices, int bias_step, int zero_point, int weight_offset, int chunk,
                           local uint16* shared) {
  OPEN_EPILOGUE;
  const int group_channels = channels / groups, group_outputs = out_channels / groups;
  const int in_slices = ceil_div(group_channels, 4), depth = kernel_height * kernel_width * in_slices;
  const int group_slabs = ceil_div(group_outputs, 4 * BLOCK_SLICES), slabs = groups * group_slabs;
  const int across = ceil_div(out_width, BLOCK_X), down = ceil_div(out_height, BLOCK_Y);
  const int group_x = get_local_size(0), group_y = get_local_size(1), splits = get_local_size(2);
  const int thread = get_local_id(0) + group_x * get_local_id(1), split = get_local_id(2);

  int matrix = get_group_id(0), image, top, left;
  const int slab = next_digit(&matrix, slabs), group = slab / group_slabs;
  if (group_y == 1) {
    image = next_digit(&matrix, ceil_div(images * down * across, group_x)) * group_x + get_local_id(0);
    left = next_digit(&image, across) * BLOCK_X;
    top = next_digit(&image, down) * BLOCK_Y;
  } else {
    top = (next_digit(&matrix, ceil_div(down, group_y)) * group_y + get_local_id(1)) * BLOCK_Y;
    image = next_digit(&matrix, ceil_div(images * across, group_x)) * group_x + get_local_id(0);
    left = next_digit(&image, across) * BLOCK_X;
  }
  const int weight_matrix = matrix % weight_matrices;
  const int first_slice = (slab - group * group_slabs) * BLOCK_SLICES;
  const int stored_slabs = ceil_div(group_outputs, 4 * STORED_SLICES);
  const int stored_slab = (weight_matrix * groups + group) * stored_slabs + first_slice / STORED_SLICES;
  const int first_block = stored_slab * depth * STORED_SLICES + first_slice % STORED_SLICES;

  Value4 sums[PIXELS][BLOCK_SLICES];
  int x_sums[PIXELS], starts[PIXELS];
  int4 zero_sums[BLOCK_SLICES];
  REPEAT(p, PIXELS) x_sums[p] = starts[p] = 0;
  REPEAT(g, BLOCK_SLICES) {
    zero_sums[g] = 0;
    REPEAT(p, PIXELS) sums[p][g] = 0;
  }

  int k = split * UNROLL, slice = k + in_slices, tap_y = 0, tap_x = -1;
  for (int start = 0; start < depth; start += chunk) {
    const int end = min(start + chunk, depth);
#if STORAGE == STORAGE_LOCAL
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = thread + group_x * group_y * split; i < (end - start) * BLOCK_SLICES; i += group_x * group_y * splits)
      ((local Block*)shared)[i] = FETCHED(start + i / BLOCK_SLICES, i % BLOCK_SLICES);
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    for (; k < end; k += splits * UNROLL, slice += splits * UNROLL) {
      if (slice >= in_slices) {
        for (; slice >= in_slices; slice -= in_slices)
          if (++tap_x == kernel_width) tap_x = 0, tap_y++;
        REPEAT(p, PIXELS) {
          const int row = (top + p / BLOCK_X) * stride_y + tap_y * dilation_y - pad_top;
          const int column = (left + p % BLOCK_X) * stride_x + tap_x * dilation_x - pad_left;
          const bool is_inside = image < images && within(row, height) && within(column, width);
          starts[p] = is_inside ? matrix * x_step + ((image * height + row) * width + column) * channels : -1;
        }
      }
      Slice slices[PIXELS][UNROLL];
      REPEAT(p, PIXELS) {
        const int at = starts[p] < 0 ? -1 : starts[p] + group * group_channels + 4 * slice;
        load_slices(slices[p], AT(x), at, group_channels - 4 * slice, zero_point);
      }
      REPEAT(u, UNROLL) {
        REPEAT(g, BLOCK_SLICES) {
          const Block block = BLOCK(k + u, g);
          REPEAT(p, PIXELS) sums[p][g] = multiplied(sums[p][g], slices[p][u], block);
#if HAS_RUN_TIME_BYTES
          zero_sums[g] = multiplied(zero_sums[g], (zero_point & 255) * ONES, block);
#endif
        }
#if HAS_WEIGHT_OFFSET
        REPEAT(p, PIXELS) x_sums[p] = byte_dot(x_sums[p], slices[p][u], ONES);
#endif
      }
    }
  }

#if !SUMS_FLOATS
  const uint counted = HAS_RUN_TIME_BYTES && split == 0 ? kernel_height * kernel_width * group_channels : 0;
  REPEAT(p, PIXELS) REPEAT(g, BLOCK_SLICES) {
    const uint share = weight_offset * (x_sums[p] - counted * zero_point);
    sums[p][g] = as_int4(as_uint4(sums[p][g]) + share - as_uint4(zero_sums[g]));
  }
#endif
#if SPLITS_DEPTH
#define PART(p, g, z) ((local int4*)shared)[(((p) * BLOCK_SLICES + (g)) * splits + (z)) * group_x * group_y + thread]
  barrier(CLK_LOCAL_MEM_FENCE);
  REPEAT(p, PIXELS) REPEAT(g, BLOCK_SLICES) PART(p, g, split) = sums[p][g];
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int z = 1; z < splits && split == 0; z++)
    REPEAT(p, PIXELS) REPEAT(g, BLOCK_SLICES) sums[p][g] = wrapping_sum(sums[p][g], PART(p, g, z));
#endif

  if (image >= images || split > 0) return;
  REPEAT(g, BLOCK_SLICES) {
    const int output = 4 * (first_slice + g);
    const int channel = group * group_outputs + output, lanes = group_outputs - output;
    REPEAT(p, PIXELS) {
      const int row = top + p / BLOCK_X, column = left + p % BLOCK_X;
      if (lanes > 0 && row < out_height && column < out_width) {
        const int pixel = ((matrix * images + image) * out_height + row) * out_width + column;
        const Value4 sum = with_bias(sums[p][g], matrix * bias_step + channel, lanes);
        finish(sum, channel, pixel * out_channels + channel, lanes);
      }
    }
  }
}
