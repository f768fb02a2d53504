// The packed epilogue of backends/packing.py, on a slice of four channels.

// A tail is printed in front of this file, with its own macros.
#if !HAS_TAIL
#define TAIL_PARAMETERS
#define TAIL_TENSORS 0
#define TAIL_COUNT 1
#endif

#define EPILOGUE                                                                                              \
  INPUT(other), OUTPUT(y), INPUT(words), int row_length, float low, float high, float sum_low, float sum_high \
      TAIL_PARAMETERS
#define OPEN_EPILOGUE                                                                                       \
  const Epilogue epilogue = {AT(other), AT(y), AT(words), row_length, (float4)(low, high, sum_low, sum_high), \
                             {TAIL_TENSORS}}

typedef struct {
  Source other;
  Destination y;
  Source words;
  int row_length;
  float4 bounds;
  Source tail_tensors[TAIL_COUNT];
} Epilogue;

static inline int word(const Epilogue* e, int index) { return load_i32(e->words, index); }

static inline int4 look_up(const Epilogue* e, int table, int4 value) {
  const int4 at = table + (value & 255);
  return (int4)(word(e, at.x), word(e, at.y), word(e, at.z), word(e, at.w));
}

// A negative channel stands for the rounding of a staged sum.
static inline int4 row(const Epilogue* e, int index, int channel) {
  if (channel < 0) return (int4)(word(e, WORD_SUM_ROWS + index));
  if (!PER_CHANNEL) return (int4)(word(e, WORD_ROWS + index));
  return load_slice(i32, Y_ALIGNED, e->words, WORD_ROWS + index * e->row_length + channel, 4);
}

static inline long4 wide_row(const Epilogue* e, int channel) {
  return upsample(row(e, ROW_WIDE_HIGH, channel), as_uint4(row(e, ROW_WIDE_LOW, channel)));
}

static inline long4 wide_product(const Epilogue* e, int4 a, int channel) {
  return convert_long4(a) * convert_long4(row(e, ROW_MULTIPLIER, channel)) + wide_row(e, channel);
}

static inline int4 fixed_point(const Epilogue* e, int4 a, int channel) {
  a = as_int4(as_uint4(a) << as_uint4(row(e, ROW_LEFT, channel)));
  const long4 product = wide_product(e, a, channel) + convert_long4(a & -row(e, ROW_AWAY, channel) & INT_MIN);
  return convert_int4(product >> convert_long4(row(e, ROW_SHIFT, channel)));
}

// Unlike `clamp`, it keeps NaN.
static inline float4 clamp_floats(float4 a, float2 bounds) {
  return select(select(a, (float4)(bounds.x), a < bounds.x), (float4)(bounds.y), a > bounds.y);
}

#if IS_FLOAT || LOOKS_UP_FLOATS
#define Result4 float4
#else
#define Result4 int4
#endif

#if IS_FLOAT
static inline float4 finished(const Epilogue* e, Value4 sum, int channel, float4 residual) {
  float4 a = floats_of(sum);
  if (SCALING == SCALING_UNROUNDED) a = product_of(a, as_float4(row(e, ROW_MULTIPLIER, channel)));
  a = clamp_floats(a, e->bounds.xy);
  if (ADDITION) a = clamp_floats(a + residual, e->bounds.zw);
  return a;
}
#else
static inline int4 scaled(const Epilogue* e, Value4 a, int channel) {
#if MASKS
  a &= word(e, WORD_MASK);
#endif
#if SCALING == SCALING_HIGH_WORD
  const long4 product = wide_product(e, a, channel) + convert_long4(a & (ROUNDS_NEGATIVES ? INT_MIN : 0));
  return convert_int4(product >> 32) >> row(e, ROW_SHIFT, channel);
#else
#if SCALING == SCALING_FIXED_POINT
  const int4 steps = fixed_point(e, a, channel);
#elif SCALING == SCALING_FLOAT32
  const float4 product = product_of(floats_of(a), as_float4(row(e, ROW_MULTIPLIER, channel)));
  const int4 steps = rounded_to_even(fmax(fmin(product, (float4)(0x1p30f)), (float4)(-0x1p30f)));
#elif SCALING == SCALING_FLOAT64
  const long4 scale = wide_row(e, channel);
  const int4 steps = (int4)(float64_product(a.x, scale.x), float64_product(a.y, scale.y),
                            float64_product(a.z, scale.z), float64_product(a.w, scale.w));
#elif SCALING == SCALING_QUOTIENT
  const float4 scale = as_float4(row(e, ROW_MULTIPLIER, channel));
  const float4 x = floats_of(a);
  const int4 steps = (int4)(round_away(divide_float(x.x, scale.x)), round_away(divide_float(x.y, scale.y)),
                            round_away(divide_float(x.z, scale.z)), round_away(divide_float(x.w, scale.w)));
#else
  const int4 steps = a;
#endif
  return wrapping_sum(steps, row(e, ROW_ZERO_POINT, channel));
#endif
}

static inline int4 added(const Epilogue* e, int4 a, int4 b) {
  if (ADDITION == ADDITION_LINEAR) {
    const int4 total = a * word(e, WORD_SUM_FIRST) + b * word(e, WORD_SUM_SECOND) + word(e, WORD_SUM_OFFSET);
    return (total >> word(e, WORD_SUM_SHIFT)) + word(e, WORD_SUM_ZERO_POINT);
  }
  const int4 total = look_up(e, WORD_FIRST_TABLE, a) + look_up(e, WORD_SECOND_TABLE, b);
  return fixed_point(e, total, -1) + row(e, ROW_ZERO_POINT, -1);
}

// Oclgrind gets `min` wrong for a vector and a scalar.
static inline int4 bounded(int4 a, int low, int high) { return min(max(a, (int4)(low)), (int4)(high)); }

static inline Result4 finished(const Epilogue* e, Value4 sum, int channel, int4 residual) {
  int4 a = bounded(scaled(e, sum, channel), word(e, WORD_LOW), word(e, WORD_HIGH));
  if (ADDITION) a = bounded(added(e, a, residual), word(e, WORD_SUM_LOW), word(e, WORD_SUM_HIGH));
  return JOIN(as_, Result4)(LOOKS_UP ? look_up(e, WORD_TABLE, a) : a);
}
#endif

// Stores `lanes` results from `at` on.
static inline void finish_slice(const Epilogue* e, Value4 sum, int channel, int at, int lanes) {
  channel = max(channel, 0);
#if ADDS_BIAS && SUMS_FLOATS
  sum += as_float4(row(e, ROW_BIAS, channel));
#elif ADDS_BIAS
  sum = wrapping_sum(sum, row(e, ROW_BIAS, channel));
#endif
#if ADDITION
#define RESIDUAL load_slice(OTHER_TYPE, Y_ALIGNED, e->other, at, lanes)
#else
#define RESIDUAL 0
#endif
  const Result4 result = finished(e, sum, channel, RESIDUAL);
#if HAS_TAIL
#define TAIL(lane) (lane < lanes ? tail(result.s##lane, at + lane, e->tail_tensors) : 0)
  store_slice(Y_TYPE, Y_ALIGNED, e->y, at, ((Tail4)(TAIL(0), TAIL(1), TAIL(2), TAIL(3))), lanes);
#else
  store_slice(Y_TYPE, Y_ALIGNED, e->y, at, result, lanes);
#endif
}

#define finish(sum, channel, at, lanes) finish_slice(&epilogue, sum, channel, at, lanes)
#define finish_one(value, at) finish((Value4)(value), 0, at, 1)
