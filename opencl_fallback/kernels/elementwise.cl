// A thread computes one value. The axes give its place in the input, in the other operand and among the channels.

static inline Value of_maximum(Value a, Value b) { return a > b ? a : b; }
static inline Value of_minimum(Value a, Value b) { return a < b ? a : b; }
#if SUMS_FLOATS
static inline float of_abs(float a, float b) { return fabs(a); }
static inline float of_ceil(float a, float b) { return ceil(a); }
static inline float of_cos(float a, float b) { return cos(a); }
static inline float of_div(float a, float b) { return divide(a, b); }
static inline float of_elu(float a, float b) { return a > 0 ? a : expm1(a); }
static inline float of_exp(float a, float b) { return exp(a); }
static inline float of_floor(float a, float b) { return floor(a); }
static inline float of_leaky_relu(float a, float b) { return a > 0 ? a : a * b; }
static inline float of_log(float a, float b) { return log(a); }
static inline float of_mul(float a, float b) { return a * b; }
static inline float of_neg(float a, float b) { return -a; }
static inline float of_pow(float a, float b) { return pow(a, b); }
static inline float of_prelu(float a, float b) { return a >= 0 ? a : a * b; }
static inline float of_round(float a, float b) { return a == 0 ? a : rint(a) + 0.0f; }
static inline float of_rsqrt(float a, float b) { return rsqrt(a); }
static inline float of_sin(float a, float b) { return sin(a); }
static inline float of_sqrt(float a, float b) { return sqrt(a); }
static inline float of_square(float a, float b) { return a * a; }
static inline float of_squared_difference(float a, float b) { return (a - b) * (a - b); }
static inline float of_sub(float a, float b) { return a - b; }
// XNNPACK's functions, where their edges differ.
static inline float near_elu(float a, float b) { return of_elu(a, b) + 0.0f; }
static inline float near_exp(float a, float b) { return a < 88.376266f ? exp(a) : isnan(a) ? 0 : INFINITY; }
static inline float near_neg(float a, float b) { return 0.0f - a; }
static inline float near_round(float a, float b) { return rint(a); }
static inline float near_rsqrt(float a, float b) { return a == 0 ? NAN : rsqrt(a); }
static inline float near_sin(float a, float b) { return sin(a) + 0.0f; }
#endif

kernel void run(INPUT(x), INPUT(table), EPILOGUE, INPUT(axes), int rank, int outputs, int x_start_index, float alpha) {
  OPEN_EPILOGUE;
  const int output = get_global_id(0);
  if (output >= outputs) return;
  const int3 at = locate(AT(axes), rank, output);
  Value a = load(X_TYPE, AT(x), x_start_index + at.x);
#if defined(FUNCTION) && HAS_SECOND
  a = FUNCTION(a, load(OTHER_TYPE, AT(other), at.y));
#elif defined(FUNCTION)
  a = FUNCTION(a, alpha);
#elif defined(TABLE_TYPE) && HAS_SECOND
  a = load(TABLE_TYPE, AT(table), (a & 255) << 8 | (load(OTHER_TYPE, AT(other), at.y) & 255));
#elif defined(TABLE_TYPE)
  a = load(TABLE_TYPE, AT(table), a & TABLE_MASK);
#endif
  finish_apart(&epilogue, (Value4)(a), at.z, output, at.y, 1);
}
