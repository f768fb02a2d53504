// Over the middle axis of [rows, width, inner], in three passes. A row has a work group if COOPERATIVE, else a thread.
// Bytes look up their exponentials by their distance below the maximum.

#if COOPERATIVE
// The size of the work group is a power of two.
#define COMBINE(Type, value, combined)                                        \
  {                                                                           \
    local Type* parts = (local Type*)shared;                                  \
    barrier(CLK_LOCAL_MEM_FENCE);                                             \
    parts[first] = value;                                                     \
    for (int gap = step / 2; gap > 0; gap /= 2) {                             \
      barrier(CLK_LOCAL_MEM_FENCE);                                           \
      if (first < gap) parts[first] = combined(parts[first], parts[first + gap]); \
    }                                                                         \
    barrier(CLK_LOCAL_MEM_FENCE);                                             \
    value = parts[0];                                                         \
  }
#else
#define COMBINE(Type, value, combined)
#endif
#define PLUS(a, b) ((a) + (b))
#define EACH_OWN(i) for (int i = first; i < width; i += step)
#define X(i) load(X_TYPE, AT(x), start + (i) * inner)

static inline long high_product(long a, long b) { return (a * b + (1L << 30)) >> 31; }

// gemmlowp's Newton iteration, for a fraction from 1/2 to 1. It gives half the reciprocal.
static inline long reciprocal(long fraction) {
  long y = NEWTON_INTERCEPT + high_product(fraction, NEWTON_SLOPE);
  REPEAT(turn, 3) y += 4 * high_product(y, (1L << 29) - high_product(fraction, y));
  return min(2 * y, (long)INT_MAX);
}

kernel void run(INPUT(x), INPUT(exponentials), EPILOGUE, int rows, int width, int inner, float beta, float out_scale,
                local long* shared) {
  OPEN_EPILOGUE;
#if COOPERATIVE
  const int row = get_group_id(0), first = get_local_id(0), step = get_local_size(0);
#else
  const int row = get_global_id(0), first = 0, step = 1;
  if (row >= rows) return;
#endif
  const int start = row / inner * width * inner + row % inner;

#if defined(IN_FIXED_POINT) || defined(IN_FLOAT32)
  int peak = INT_MIN;
  EACH_OWN(i) peak = max(peak, X(i));
  COMBINE(int, peak, max)
#endif

#if defined(IN_FIXED_POINT)
#define EXPONENTIAL(i) (long)load_i32(AT(exponentials), peak - X(i))
  long total = 0;
  EACH_OWN(i) total += (EXPONENTIAL(i) + 2048) >> 12;
  COMBINE(long, total, PLUS)
  const int bits = 64 - (int)clz(total), shift = bits + 11 - OUTPUT_BITS;
  const long inverse = reciprocal(total << (62 - bits) >> 31);
  EACH_OWN(i) finish_one((int)(((high_product(EXPONENTIAL(i), inverse) >> (shift - 1)) + 1) >> 1), start + i);

#elif defined(IN_FLOAT32)
#define EXPONENTIAL(i) load_f32(AT(exponentials), peak - X(i))
  float total = 0;
  for (int i = 0; i < width; i++) total += EXPONENTIAL(i);  // the order decides the bits, so no thread takes a share
  const float inverse = divide_float(1.0f, total * out_scale);
  EACH_OWN(i) {
    const float share = fmin(EXPONENTIAL(i) * inverse, 0x1p20f);
    finish_one((int)(ADDS_HALF ? floor(share + 0.5f) : round(share)), start + i);
  }

#else
#define EXPONENTIAL(i) exp((direction * X(i) - peak) * fabs(beta))
  const float direction = beta < 0 ? -1.0f : 1.0f;
  float peak = -INFINITY;
  EACH_OWN(i) peak = fmax(peak, direction * X(i));
  COMBINE(float, peak, fmax)
  float2 sum = 0;
  EACH_OWN(i) sum = compensated_sum(sum, EXPONENTIAL(i));
  float total = sum.x;
  COMBINE(float, total, PLUS)
  const float inverse = 1 / total;
  EACH_OWN(i) finish_one(EXPONENTIAL(i) * inverse, start + i * inner);
#endif
}
