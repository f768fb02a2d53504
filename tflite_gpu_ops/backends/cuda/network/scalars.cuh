// How generated stages reach memory and reduce.

// x / DIVISOR for x up to MOST. Where the compiler knows that x is small, it takes many steps in 16 bits.
template <unsigned DIVISOR, unsigned MOST>
DEVICE int divided(unsigned x) {
  constexpr bool is_one_product = DIVISOR & (DIVISOR - 1) && (ui64)DIVISOR * MOST < 1ull << 32;
  return is_one_product ? (ui64)x * (~0u / DIVISOR + 1) >> 32 : x / DIVISOR;
}

template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT) Vector { T values[COUNT]; };

// One sample's pieces of UNIT bytes, between global and shared memory. Each RUN of them lands PITCH after the last.
template <int UNIT, int PIECES, int RUN, int PITCH>
DEVICE void copy(u8* to, const u8* from, int thread) {
  typedef typename Piece<UNIT>::type Type;
#pragma unroll 2
  for (int i = thread; i < PIECES; i += THREADS) ((Type*)to)[i + divided<RUN, PIECES>(i) * (PITCH - RUN)] = ((const Type*)from)[i];
}

// Joins the values of LANES neighbouring threads, and gives each the total. Beyond a warp, all threads must call it.
template <int LANES, class T, class Join>
DEVICE T reduce(T value, u8* shared, int thread, Join join) {
#pragma unroll
  for (int step = 1; step < LANES && step < 32; step *= 2) value = join(value, __shfl_xor_sync(~0u, value, step));
  if constexpr (LANES > 32) {
    T* of_warps = (T*)(shared + TOTALS);
    __syncthreads();
    of_warps[thread / 32] = value;
    __syncthreads();
    value = reduce<LANES / 32>(of_warps[thread / LANES * (LANES / 32) + thread % (LANES / 32)], shared, thread, join);
  }
  return value;
}
