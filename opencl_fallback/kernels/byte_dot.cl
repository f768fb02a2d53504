// Products of four pairs of bytes, with the device's own instruction if it has one. The weights are always int8.

#if BYTE_DOT == BYTE_DOT_ARM
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#elif BYTE_DOT == BYTE_DOT_QUALCOMM
#pragma OPENCL EXTENSION cl_qcom_dot_product8 : enable
#endif

#define IS_PTX (BYTE_DOT == BYTE_DOT_PTX || BYTE_DOT == BYTE_DOT_PACKING_PTX)
#define ONES 0x01010101U
// Flipping its top bit adds 128 to an int8, and makes it a uint8.
#define TOP_BITS 0x80808080U

// The sum wraps, so no form that saturates is given it.
static inline int byte_dot(int sum, uint x, uint w) {
  int product;
#if IS_PTX && X_IS_SIGNED
  __asm__("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(x), "r"(w), "r"(sum));
  product = 0;
#elif IS_PTX
  __asm__("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(x), "r"(w), "r"(sum));
  product = 0;
#elif BYTE_DOT == BYTE_DOT_KHRONOS
  product = X_IS_SIGNED ? dot_4x8packed_ss_int(x, w) : dot_4x8packed_us_int(x, w);
#elif BYTE_DOT == BYTE_DOT_ARM && X_IS_SIGNED
  product = arm_dot(as_char4(x), as_char4(w));
#elif BYTE_DOT == BYTE_DOT_ARM
  // Arm's operands are both signed or both unsigned.
  product = as_int(arm_dot(as_uchar4(x), as_uchar4(w ^ TOP_BITS)) - arm_dot(as_uchar4(x), as_uchar4(TOP_BITS)));
#elif BYTE_DOT == BYTE_DOT_QUALCOMM
  // Qualcomm's first operand is signed, and its second unsigned.
  product = X_IS_SIGNED ? qcom_dot8_acc(x, w ^ TOP_BITS, -qcom_dot8_acc(x, TOP_BITS, 0)) : qcom_dot8_acc(w, x, 0);
#else
  const int4 values = X_IS_SIGNED ? convert_int4(as_char4(x)) : convert_int4(as_uchar4(x));
  const int4 products = values * convert_int4(as_char4(w));
  product = products.x + products.y + products.z + products.w;
#endif
  return as_int(as_uint(sum) + as_uint(product));
}

// One input slice into one output slice.
static inline int4 byte_dots(int4 sum, uint x, uint4 w) {
  return (int4)(byte_dot(sum.x, x, w.x), byte_dot(sum.y, x, w.y), byte_dot(sum.z, x, w.z), byte_dot(sum.w, x, w.w));
}

static inline uint as_word(int4 bytes) { return as_uint(convert_uchar4(bytes & 255)); }

// Each value is first brought into the range of the input's type.
static inline uint saturated_word(int4 a) {
#if BYTE_DOT == BYTE_DOT_PACKING_PTX
#if X_IS_SIGNED
#define PACK "cvt.pack.sat.s8.s32.b32 %0, %1, %2, %3;"
#else
#define PACK "cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;"
#endif
  uint high, all;
  __asm__(PACK : "=r"(high) : "r"(a.w), "r"(a.z), "r"(0));
  __asm__(PACK : "=r"(all) : "r"(a.y), "r"(a.x), "r"(high));
  return all;
#else
  return X_IS_SIGNED ? as_uint(convert_char4_sat(a)) : as_uint(convert_uchar4_sat(a));
#endif
}

// Each hexadecimal digit of `picks` names one of the eight bytes of `a` and `b`.
static inline uint permuted(uint a, uint b, uint picks) {
#if IS_PTX
  __asm__("prmt.b32 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(picks));
  return a;
#else
  uint word = 0;
  REPEAT(i, 4) word |= ((picks >> 4 * i & 4 ? b : a) >> 8 * (picks >> 4 * i & 3) & 255) << 8 * i;
  return word;
#endif
}
