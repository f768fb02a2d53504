// Takes the place of epilogue.cl in the quantized GEMM, whose multipliers and shifts may be tensors.

#define EPILOGUE \
  OUTPUT(y), INPUT(multipliers), INPUT(shifts), int multiplier, int shift, int out_zero_point, int low, int high
#define OPEN_EPILOGUE

static inline int4 requantized(int4 sum, int4 multiplier, int4 shift, int zero_point, int low, int high) {
  const long4 left = convert_long4(clamp(shift, (int4)(0), (int4)(32)));
  const long4 right = -convert_long4(clamp(shift, (int4)(-62), (int4)(0)));
  const long4 raised = convert_long4(convert_int4_sat(convert_long4(sum) * ((long4)(1) << left)));
  const long4 product = min((raised * convert_long4(multiplier) + (1L << 30)) >> 31, (long4)(INT_MAX));
  const long4 nudge = ((long4)(1) << right >> 1) + ((product < 0) & (right > 0));  // true is -1
  return convert_int4(clamp(((product + nudge) >> right) + zero_point, (long4)(low), (long4)(high)));
}

#define VECTOR(is_tensor, tensor, number, channel, lanes) \
  ((is_tensor) ? load_slice(i32, Y_ALIGNED, AT(tensor), channel, lanes) : (int4)(number))

#define finish(sum, channel, at, lanes)                                                                 \
  store_slice(Y_TYPE, Y_ALIGNED, AT(y), at,                                                             \
              requantized(sum, VECTOR(HAS_MULTIPLIERS, multipliers, multiplier, channel, lanes),        \
                          VECTOR(HAS_SHIFTS, shifts, shift, channel, lanes), out_zero_point, low, high), \
              lanes)
