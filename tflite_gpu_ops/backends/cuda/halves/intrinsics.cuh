// The PTX of the float16 kernel, for sm_80 and later. A word holds a pair of halves.

// sums += a 16x8 tile times an 8x8 one. `a` has the word of the upper rows, and then that of the lower.
DEVICE void multiply_8(float (&sums)[4], const unsigned* a, unsigned b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}

// Two of those steps.
DEVICE void multiply_16(float (&sums)[4], const unsigned* a, const unsigned* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// 8x8 tiles from shared memory. Each eight lanes name the rows of one.
template <int COUNT>
DEVICE void load_tiles(unsigned* to, const uint4* row) {
  unsigned at = __cvta_generic_to_shared(row);
  if constexpr (COUNT == 4)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3},[%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(at));
  else if constexpr (COUNT == 2)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1},[%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(at));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0},[%1];" : "=r"(to[0]) : "r"(at));
}

// Starts a copy from global to shared memory, or writes zeros.
template <int BYTES>
DEVICE void start_copy(void* to, const void* from, bool is_present) {
  unsigned at = __cvta_generic_to_shared(to), count = is_present ? BYTES : 0;
  if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0],[%1],16,%2;" ::"r"(at), "l"(from), "r"(count));
  else asm volatile("cp.async.ca.shared.global [%0],[%1],%2,%3;" ::"r"(at), "l"(from), "n"(BYTES), "r"(count));
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Both rounded to nearest.
template <bool RELU>
DEVICE unsigned pair_of(float first, float second) {
  unsigned pair;
  if (RELU) asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE float half_of(unsigned pair, int index) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(pair >> 16 * index)));
  return value;
}

#define BINARY(name, type, constraint, instruction)                                        \
  DEVICE type name(type a, type b) {                                                       \
    asm(instruction " %0, %0, %1;" : "+" constraint(a) : constraint(b));                   \
    return a;                                                                              \
  }

// These four hand on a NaN.
BINARY(at_least, float, "f", "max.NaN.f32")
BINARY(at_most, float, "f", "min.NaN.f32")
BINARY(at_least, unsigned, "r", "max.NaN.f16x2")
BINARY(at_most, unsigned, "r", "min.NaN.f16x2")
BINARY(larger_numbers, unsigned, "r", "max.f16x2")

#if __CUDA_ARCH__ >= 860
BINARY(at_most_in_size, float, "f", "min.NaN.xorsign.abs.f32")
#else
DEVICE float at_most_in_size(float x, float limit) { return at_most(at_least(x, -limit), limit); }
#endif

DEVICE unsigned from_next_lane(unsigned word) { return __shfl_xor_sync(~0u, word, 1); }

DEVICE float hard_swish(float x) { return x * __saturatef((x + 3) * (1.f / 6)); }
