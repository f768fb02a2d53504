// Roundings that OpenCL does not promise: its division may be 2.5 ulp off, float64 is optional, and the embedded
// profile may round toward zero.

// Drops low bits, with ties to even. The lowest bit of `a` must be set if anything below it was.
static inline ulong shift_to_even(ulong a, int bits) { return (a + (1UL << (bits - 1)) - 1 + (a >> bits & 1)) >> bits; }

#if EMULATES_ROUNDING
// The float nearest to a * 2**exponent, with ties to even, where that is a normal number.
static inline float nearest(ulong a, int exponent) {
  const int extra = max(40 - (int)clz(a), 0);
  return ldexp((float)(extra ? shift_to_even(a, extra) : a), exponent + extra);
}

static inline float nearest_float(int a) { return a < 0 ? -nearest(abs(a), 0) : nearest(a, 0); }

static inline float nearest_product(float a, float b) {
  if (!(isnormal(a) && isnormal(b))) return a * b;
  const ulong product = (ulong)((as_uint(a) & 0x7FFFFF) | 0x800000) * ((as_uint(b) & 0x7FFFFF) | 0x800000);
  const float magnitude = nearest(product, (int)(as_uint(a) >> 23 & 255) + (int)(as_uint(b) >> 23 & 255) - 300);
  return (a < 0) != (b < 0) ? -magnitude : magnitude;
}

// `a` is within 2**30. Every step is exact, so the rounding mode plays no part.
static inline int nearest_int(float a) {
  const int whole = (int)fabs(a);
  const float rest = fabs(a) - (float)whole;
  const int magnitude = whole + (rest > 0.5f || (rest == 0.5f && (whole & 1)));
  return a < 0 ? -magnitude : magnitude;
}

#define EACH_LANE(Type, f, a) (Type)(f((a).x), f((a).y), f((a).z), f((a).w))
#if SUMS_FLOATS
#define floats_of(a) (a)
#else
#define floats_of(a) EACH_LANE(float4, nearest_float, a)
#endif
#define multiply_float nearest_product
#define int_to_float nearest_float
static inline float nearest_whole(float a) { return fabs(a) < 0x1p23f ? copysign((float)nearest_int(a), a) : a; }
static inline int4 rounded_to_even(float4 a) { return EACH_LANE(int4, nearest_int, a); }
static inline float4 product_of(float4 a, float4 b) {
  return (float4)(nearest_product(a.x, b.x), nearest_product(a.y, b.y),
                  nearest_product(a.z, b.z), nearest_product(a.w, b.w));
}
#else
#define floats_of convert_float4
#define multiply_float(a, b) ((a) * (b))
#define int_to_float convert_float
#define nearest_whole rint
#define rounded_to_even convert_int4_rte
#define product_of(a, b) ((a) * (b))
#endif

// IEEE's a / b, where that is a normal number.
static inline float divide_float(float a, float b) {
  if (!(isnormal(a) && isnormal(b))) return a / b;
  const ulong dividend = (ulong)((as_uint(a) & 0x7FFFFF) | 0x800000) << 32, divisor = (as_uint(b) & 0x7FFFFF) | 0x800000;
  const ulong quotient = dividend / divisor;
  const int extra = 8 + (int)(quotient >> 32);
  const int exponent = (int)(as_uint(a) >> 23 & 255) - (int)(as_uint(b) >> 23 & 255) + extra - 32;
  const float magnitude = ldexp((float)shift_to_even(quotient | (quotient * divisor != dividend), extra), exponent);
  return (a < 0) != (b < 0) ? -magnitude : magnitude;
}

// IEEE's square root. That of OpenCL may be 3 ulp off, so it is moved until its square fits.
static inline float square_root(float x) {
  if (!(isnormal(x) && x > 0)) return sqrt(x);
  const int exponent = (int)(as_uint(x) >> 23) - 127, half_exponent = exponent >> 1;
  const long square = (long)((as_uint(x) & 0x7FFFFF) | 0x800000) << (23 + (exponent & 1));
  long root = (long)sqrt((float)square);
  while (root * (root + 1) < square) root++;
  while (root * (root - 1) >= square) root--;
  return ldexp((float)root, half_exponent - 23);
}

// Some drivers' tanh never reaches 1.
static inline float saturating_tanh(float x) { return fabs(x) > 10 ? copysign(1.0f, x) : tanh(x); }

static inline float round_to_half(float x) {
  ushort bits;
  vstore_half_rte(x, 0, (half*)&bits);
  return vload_half(0, (const half*)&bits);
}

// Ties go away from zero. NaN and what does not fit give -2**31, as on x86.
static inline int round_away(float x) { return fabs(x) < 0x1p31f ? (int)round(x) : INT_MIN; }

// round_away of a float64 product. `scale` is the bits of a float64 that is not negative.
static inline int float64_product(int a, long scale) {
  const int exponent = (int)(scale >> 52);
  if (a == 0 || exponent == 0) return 0;
  const ulong magnitude = abs(a), zeros = clz(magnitude);
  const ulong left = magnitude << zeros, right = (ulong)scale << 11 | 1UL << 63, high = mul_hi(left, right);
  const ulong product = high >> 1 | ((high & 1) != 0 || left * right != 0);
  const int extra = 9 + (int)(product >> 62), fraction_bits = 1021 + (int)zeros - exponent - extra;
  if (fraction_bits > 54) return 0;
  if (fraction_bits < 1) return INT_MIN;
  const ulong whole = ((shift_to_even(product, extra) >> (fraction_bits - 1)) + 1) >> 1;
  return whole >> 31 ? INT_MIN : a < 0 ? -(int)whole : (int)whole;
}
