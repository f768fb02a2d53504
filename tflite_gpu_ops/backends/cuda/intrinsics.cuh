// Every line of PTX that the kernels use. SIGNED says whether the input's bytes are int8 or uint8.
#define DEVICE __device__ __forceinline__

#define MULTIPLY_TILES(type)                                                                                      \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                                \
      : "r"(top[0]), "r"(bottom[0]), "r"(top[1]), "r"(bottom[1]), "r"(b0), "r"(b1))

#if __CUDA_ARCH__ >= 800
#define MULTIPLY_HALF_TILES(type)                                                                       \
  asm("mma.sync.aligned.m16n8k16.row.col.s32." type ".s8.s32 {%0,%1,%2,%3},{%4,%5},{%6},{%0,%1,%2,%3};" \
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                      \
      : "r"(top), "r"(bottom), "r"(b))
#else  // Turing multiplies eight rows at a time, in the same layout.
#define MULTIPLY_HALF_TILES(type)                                                         \
  for (int i = 0; i < 4; i += 2)                                                          \
    asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0,%1},{%2},{%3},{%0,%1};" \
        : "+r"(sums[i]), "+r"(sums[i + 1])                                                \
        : "r"(i ? bottom : top), "r"(b))
#endif

// sums += a 16x16 tile of input bytes times a 16x8 tile of int8 weights. It wraps, as LiteRT's accumulators do.
template <bool SIGNED>
DEVICE void multiply_half_tiles(int (&sums)[4], unsigned top, unsigned bottom, unsigned b) {
  if (SIGNED) MULTIPLY_HALF_TILES("s8");
  else MULTIPLY_HALF_TILES("u8");
}

// The same with a depth of 32.
template <bool SIGNED>
DEVICE void multiply_tiles(int (&sums)[4], const unsigned* top, const unsigned* bottom, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  if (SIGNED) MULTIPLY_TILES("s8");
  else MULTIPLY_TILES("u8");
#else
  multiply_half_tiles<SIGNED>(sums, top[0], bottom[0], b0);
  multiply_half_tiles<SIGNED>(sums, top[1], bottom[1], b1);
#endif
}

// sum + four input bytes times four int8 weights.
template <bool SIGNED>
DEVICE int dot4(unsigned bytes, unsigned weights, int sum) {
  if (SIGNED) asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(weights));
  else asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(weights));
  return sum;
}

// sum + the low or the high two input bytes times two int16 weights.
template <bool SIGNED>
DEVICE int dot2(unsigned bytes, bool is_high, unsigned weights, int sum) {
#define DOT2(form) asm("dp2a." form " %0, %1, %2, %0;" : "+r"(sum) : "r"(weights), "r"(bytes))
  if (SIGNED && is_high) DOT2("hi.s32.s32");
  else if (SIGNED) DOT2("lo.s32.s32");
  else if (is_high) DOT2("hi.s32.u32");
  else DOT2("lo.s32.u32");
  return sum;
}

// (a * b + addend) >> 32. This carry chain becomes one IMAD.HI, where plain C costs three or four instructions.
DEVICE int high_word(int a, int b, long long addend) {
  int high;
  asm("{.reg .s32 low; mad.lo.cc.s32 low, %1, %2, %3; madc.hi.s32 %0, %1, %2, %4;}"
      : "=r"(high)
      : "r"(a), "r"(b), "r"((int)addend), "r"((int)(addend >> 32)));
  return high;
}

DEVICE unsigned unsigned_high_word(unsigned a, unsigned b, long long addend) {
  unsigned high;
  asm("{.reg .u32 low; mad.lo.cc.u32 low, %1, %2, %3; madc.hi.u32 %0, %1, %2, %4;}"
      : "=r"(high)
      : "r"(a), "r"(b), "r"((int)addend), "r"((int)(addend >> 32)));
  return high;
}

// a * b + c on the bits of floats, rounded down. Subnormal ones are kept, at full speed.
DEVICE int multiply_add_down(int a, int b, int c) {
  asm("fma.rm.f32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Two saturated bytes, below the low half of `above`.
template <bool SIGNED>
DEVICE unsigned saturate2(int first, int second, unsigned above) {
  if (SIGNED) asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(second), "r"(first));
  else asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(above) : "r"(second), "r"(first));
  return above;
}

// The entry for a saturated value, in a table in shared memory that is aligned to its size. Saturating makes the address.
template <bool SIGNED, bool ENTRY_SIGNED>
DEVICE int look_up(const void* table, int value) {
  unsigned start = __cvta_generic_to_shared(table);
  const void* entry = __cvta_shared_to_generic(saturate2<SIGNED>(value, SIGNED ? (signed char)(start >> 8) : start >> 8 & 255, start >> 16));
  return ENTRY_SIGNED ? (int)*(const signed char*)entry : (int)*(const unsigned char*)entry;
}

// One instruction, where a shift and a cast are two.
template <bool SIGNED>
DEVICE int byte_of(unsigned word, int index) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(SIGNED ? 0x8880 + 0x1111 * index : 0x4440 + index));
  return word;
}

DEVICE unsigned from_four_lanes_on(unsigned word) { return __shfl_down_sync(~0u, word, 4); }

DEVICE int from_lane_xor(int value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

DEVICE int bit_length(int value) { return 32 - __clz(value); }

DEVICE float sigmoid(float x) {
  float y;
  asm("{.reg .f32 e; ex2.approx.ftz.f32 e, %1; add.f32 e, e, 1.0; rcp.approx.ftz.f32 %0, e;}"
      : "=f"(y) : "f"(x * -1.44269504f));
  return y;
}

// Four tiles of 8 rows of 16 bytes, from shared memory. Each lane names a row, and lane 4g + t gets word t of rows g.
DEVICE void load_tiles(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"((unsigned)__cvta_generic_to_shared(row))
               : "memory");
}

DEVICE uint4* shared_memory() {
  extern __shared__ uint4 dynamic[];
  return dynamic;
}

// On Hopper a kernel starts early and fetches its constants. It must call this before it touches any activation.
// Only the last blocks signal the next kernel, since a signal takes as long as the start of a block.
DEVICE void wait_for_input() {
#if __CUDA_ARCH__ >= 900
  if (gridDim.x - blockIdx.x <= 528) asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
