// Roundings that OpenCL does not promise: its division may be 2.5 ulp off, and float64 is optional.

// Drops low bits, with ties to even. The lowest bit of `a` must be set if anything below it was.
static inline ulong shift_to_even(ulong a, int bits) { return (a + (1UL << (bits - 1)) - 1 + (a >> bits & 1)) >> bits; }

// IEEE's a / b, where that is a normal number.
static inline float divide(float a, float b) {
  if (!(isnormal(a) && isnormal(b))) return a / b;
  const ulong dividend = (ulong)((as_uint(a) & 0x7FFFFF) | 0x800000) << 32, divisor = (as_uint(b) & 0x7FFFFF) | 0x800000;
  const ulong quotient = dividend / divisor;
  const int extra = 8 + (int)(quotient >> 32);
  const int exponent = (int)(as_uint(a) >> 23 & 255) - (int)(as_uint(b) >> 23 & 255) + extra - 32;
  const float magnitude = ldexp((float)shift_to_even(quotient | (quotient * divisor != dividend), extra), exponent);
  return (a < 0) != (b < 0) ? -magnitude : magnitude;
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
