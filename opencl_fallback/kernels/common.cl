// Comes before every kernel. Sizes are arguments, so that layers share programs; types and tiles are macros.

// A fused multiply-add would change the floats that decide integers. Loops that want one say `mad`.
#pragma OPENCL FP_CONTRACT OFF

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define REPEAT(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// A tensor is a place in a buffer, since the values of a model share one.
#define INPUT(name) global const uchar* restrict name##_buffer, uint name##_start
#define OUTPUT(name) global uchar* restrict name##_buffer, uint name##_start
#define AT(name) (name##_buffer + name##_start)
typedef global const uchar* Source;
typedef global uchar* Destination;

#define WINDOW                                                                                              \
  int height, int width, int channels, int out_height, int out_width, int out_channels, int kernel_height,  \
      int kernel_width, int stride_y, int stride_x, int dilation_y, int dilation_x, int pad_top, int pad_left

#if SUMS_FLOATS
#define Value float
#define Value4 float4
#define multiply_add(a, b, c) mad(a, b, c)
#else
#define Value int
#define Value4 int4
#define multiply_add(a, b, c) wrapping_sum((a) * (b), c)
#endif

static inline int4 wrapping_sum(int4 a, int4 b) { return as_int4(as_uint4(a) + as_uint4(b)); }
static inline int ceil_div(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }
static inline bool within(int index, int size) { return (uint)index < (uint)size; }

// Takes the fastest-changing digit off a mixed-radix number.
static inline int next_digit(int* number, int radix) {
  const uint rest = (uint)*number / (uint)radix, digit = *number - rest * radix;
  *number = rest;
  return digit;
}

// Kahan's summation, as devices need not have float64. y is what x has too much.
static inline float2 compensated_sum(float2 total, float term) {
  const float corrected = term - total.y, sum = total.x + corrected;
  return (float2)(sum, isfinite(sum) ? (sum - total.x) - corrected : 0.0f);
}

// Each type is read as int or float: one value, or four aligned ones.
#define PLAIN_TYPE(name, Stored, Wide)                                                                       \
  static inline Wide load_##name(Source p, int i) { return ((global const Stored*)p)[i]; }                   \
  static inline Wide##4 load4_##name(Source p, int i) {                                                      \
    return convert_##Wide##4(*(global const Stored##4*)((global const Stored*)p + i));                       \
  }                                                                                                          \
  static inline void store_##name(Destination p, int i, Wide v) { ((global Stored*)p)[i] = v; }              \
  static inline void store4_##name(Destination p, int i, Wide##4 v) {                                        \
    *(global Stored##4*)((global Stored*)p + i) = convert_##Stored##4(v);                                    \
  }
PLAIN_TYPE(u8, uchar, int)
PLAIN_TYPE(i8, char, int)
PLAIN_TYPE(u16, ushort, int)
PLAIN_TYPE(i16, short, int)
PLAIN_TYPE(i32, int, int)
PLAIN_TYPE(f32, float, float)

// Half storage is part of OpenCL itself. Only half arithmetic is an extension, and sums are float32 anyway.
static inline float load_f16(Source p, int i) { return vload_half(i, (global const half*)p); }
static inline float4 load4_f16(Source p, int i) { return vloada_half4(i >> 2, (global const half*)p); }
static inline void store_f16(Destination p, int i, float v) { vstore_half_rte(v, i, (global half*)p); }
static inline void store4_f16(Destination p, int i, float4 v) { vstorea_half4_rte(v, i >> 2, (global half*)p); }

static inline int4 bfloat_bits(float4 v) {
  const uint4 bits = as_uint4(v);
  return select(as_int4((bits + 0x7FFF + (bits >> 16 & 1)) >> 16), (int4)(0x7FC0), isnan(v));
}
static inline float load_bf16(Source p, int i) { return as_float((uint)load_u16(p, i) << 16); }
static inline float4 load4_bf16(Source p, int i) { return as_float4(as_uint4(load4_u16(p, i)) << 16); }
static inline void store_bf16(Destination p, int i, float v) { store_u16(p, i, bfloat_bits((float4)(v)).x); }
static inline void store4_bf16(Destination p, int i, float4 v) { store4_u16(p, i, bfloat_bits(v)); }

// The first `lanes` of a slice, which is four channels. The others are neither read nor written, and count as zero.
#define PARTIAL_SLICES(name, Wide)                                                                           \
  static inline Wide##4 gather_##name(Source p, int i, int step, int lanes) {                                \
    return (Wide##4)(load_##name(p, i), lanes > 1 ? load_##name(p, i + step) : 0,                            \
                     lanes > 2 ? load_##name(p, i + 2 * step) : 0, lanes > 3 ? load_##name(p, i + 3 * step) : 0); \
  }                                                                                                          \
  static inline void scatter_##name(Destination p, int i, Wide##4 v, int lanes) {                            \
    store_##name(p, i, v.x);                                                                                 \
    if (lanes > 1) store_##name(p, i + 1, v.y);                                                              \
    if (lanes > 2) store_##name(p, i + 2, v.z);                                                              \
    if (lanes > 3) store_##name(p, i + 3, v.w);                                                              \
  }
PARTIAL_SLICES(u8, int)
PARTIAL_SLICES(i8, int)
PARTIAL_SLICES(i16, int)
PARTIAL_SLICES(i32, int)
PARTIAL_SLICES(f32, float)
PARTIAL_SLICES(f16, float)
PARTIAL_SLICES(bf16, float)

#define load(type, p, i) JOIN(load_, type)(p, i)
#define store(type, p, i, v) JOIN(store_, type)(p, i, v)
#define gather(type, p, i, step, lanes) JOIN(gather_, type)(p, i, step, lanes)
#define load_slice(type, aligned, p, i, lanes) ((aligned) ? JOIN(load4_, type)(p, i) : gather(type, p, i, 1, lanes))
#define store_slice(type, aligned, p, i, v, lanes) \
  ((aligned) ? JOIN(store4_, type)(p, i, v) : JOIN(scatter_, type)(p, i, v, lanes))

// Copies `unit` bytes, a power of two up to 16 to which both sides are aligned.
static inline void move(Destination to, Source from, int unit) {
  if (unit == 16) *(global uint4*)to = *(global const uint4*)from;
  else if (unit == 8) *(global uint2*)to = *(global const uint2*)from;
  else if (unit == 4) *(global uint*)to = *(global const uint*)from;
  else if (unit == 2) *(global ushort*)to = *(global const ushort*)from;
  else *to = *from;
}

#define NEAREST (CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST)

// A bias that is a tensor. A constant one is part of the epilogue.
#ifdef BIAS_TYPE
#define with_bias(sum, at, lanes) multiply_add(gather(BIAS_TYPE, AT(bias), at, 1, lanes), (Value4)(1), sum)
#else
#define with_bias(sum, at, lanes) (sum)
#endif
