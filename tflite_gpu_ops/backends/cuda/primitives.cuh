// What the C text of backends/primitives.py takes from OpenCL.
typedef signed char i8;
typedef long long i64;
typedef unsigned long long ui64;
typedef unsigned uint;

// C++ leaves the magnitude of the least integer undefined.
DEVICE int wrapping_abs(int a) { return a < 0 ? 0u - a : a; }
DEVICE i64 wrapping_abs(i64 a) { return a < 0 ? 0ull - a : a; }
#define abs wrapping_abs

// These products never become part of a multiply-add.
#define multiply_float __fmul_rn
#define multiply_double __dmul_rn
#define divide_float(a, b) ((a) / (b))
#define divide_double divide_float
#define nearest_whole rint
#define square_root sqrt
#define saturating_tanh tanh
DEVICE float clamp(float x, float low, float high) { return fminf(fmaxf(x, low), high); }
