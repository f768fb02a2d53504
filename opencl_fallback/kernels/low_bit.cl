// Weights of 2 or 4 bits, read as the file stores them. A run of weights has one scale and one zero point.
// With CODES_ALIGNED, each slice of inputs is whole, starts a byte and lies within one run.

#define WEIGHTS INPUT(codes), INPUT(scales), int scale_run, INPUT(zeros), int zero_run
#define FOUR_WEIGHTS(at, lanes) \
  four_weights(AT(codes), AT(scales), scale_run, AT(zeros), zero_run, weight_offset, at, lanes)

#if SUMS_FLOATS
#define FourWeights float4
#else
#define FourWeights uint
#endif

#if CODES_ALIGNED
#define EACH_LANE(Vector, type, p, at) (Vector)(load(type, p, at))
#else
#define EACH_LANE(Vector, type, p, at) \
  (Vector)(load(type, p, (at).x), load(type, p, (at).y), load(type, p, (at).z), load(type, p, (at).w))
#endif

// Those from `first` on. The last of the `lanes` that exist stands in for the others, whose inputs are zeros.
static inline FourWeights four_weights(Source codes, Source scales, uint scale_run, Source zeros, uint zero_run,
                                       int offset, uint first, int lanes) {
#if CODES_ALIGNED
  const uint at = first, bits = CODE_BITS == 4 ? load_u16(codes, at / 4) : load_u8(codes, at / 4);
  const uint4 slots = (uint4)(0, 1, 2, 3);
#else
  const uint4 at = first + min((uint4)(0, 1, 2, 3), (uint4)(lanes - 1));
  const uint4 bits = EACH_LANE(uint4, u8, codes, at / (8 / CODE_BITS)), slots = at % (8 / CODE_BITS);
#endif
  int4 values = as_int4((uint4)(bits) << (32 - CODE_BITS * (slots + 1))) >> (32 - CODE_BITS);
#if HAS_ZEROS
  values -= EACH_LANE(int4, i32, zeros, at / zero_run);
#endif
#if !SUMS_FLOATS
  return as_word(HAS_WEIGHT_OFFSET ? values - offset : values);
#elif defined SCALE_TYPE
  return convert_float4(values) * EACH_LANE(float4, SCALE_TYPE, scales, at / scale_run);
#else
  return convert_float4(values);
#endif
}
