// Weights of 2 or 4 bits, read as the file stores them. A run of weights has one scale and one zero point.

#define WEIGHTS INPUT(codes), INPUT(scales), int scale_run, INPUT(zeros), int zero_run
#define FOUR_WEIGHTS(at) four_weights(AT(codes), AT(scales), scale_run, AT(zeros), zero_run, at)

#if SUMS_FLOATS
#define FourWeights float4
#else
#define FourWeights uint
#endif

// Those from `at` on, which is a multiple of four.
static inline FourWeights four_weights(Source codes, Source scales, uint scale_run, Source zeros, uint zero_run,
                                       uint at) {
  const uint bits = CODE_BITS == 4 ? load_u16(codes, at / 4) : load_u8(codes, at / 4);
  int4 values = as_int4((uint4)(bits) << (32 - CODE_BITS * (uint4)(1, 2, 3, 4))) >> (32 - CODE_BITS);
#if HAS_ZEROS
  values -= load_i32(zeros, at / zero_run);
#endif
#if !SUMS_FLOATS
  return as_word(values);
#elif defined SCALE_TYPE
  return convert_float4(values) * load(SCALE_TYPE, scales, at / scale_run);
#else
  return convert_float4(values);
#endif
}
