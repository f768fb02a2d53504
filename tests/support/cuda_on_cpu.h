// Stands in for intrinsics.cuh, and for the little of CUDA that the kernels use, so that g++ can run them.
// The threads of a block are coroutines. A warp's meet at each product or shuffle, and all meet at a barrier.
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define DEVICE inline
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

// C++'s own headers would take longer to compile than a kernel.
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
extern "C" float fminf(float, float), fmaxf(float, float), expf(float);
extern "C" double fabs(double), round(double);

struct alignas(8) int2 { int x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
inline int2 make_int2(int x, int y) { return {x, y}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

template <class To, class From> To bits(From from) { To to; memcpy(&to, &from, sizeof to); return to; }
#define __int_as_float bits<float, int>
#define __float_as_int bits<int, float>
#define __longlong_as_double bits<double, long long>
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  unsigned long long both = (unsigned long long)b << 32 | a;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (both >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class Half>
unsigned larger_halves(unsigned a, unsigned b) { return (unsigned)max<Half>(a >> 16, b >> 16) << 16 | (max<Half>(a, b) & 0xffff); }
#define __vmaxs2 larger_halves<short>
#define __vmaxu2 larger_halves<unsigned short>

static struct { unsigned x; } gridDim, blockIdx, threadIdx;
static jmp_buf scheduler, lanes[THREADS];  // swapcontext would make a system call at each switch
inline void switch_to(jmp_buf next, jmp_buf current) { if (!_setjmp(current)) _longjmp(next, 1); }
inline void wait_for_other_lanes() { switch_to(scheduler, lanes[threadIdx.x]); }
static unsigned running[THREADS / 32], waiting[THREADS / 32];  // a bit for each lane

inline void yield_to_other_warps() {
  waiting[threadIdx.x / 32] |= 1u << threadIdx.x % 32;
  wait_for_other_lanes();
}

inline void __syncthreads() { yield_to_other_warps(); }  // each of them runs until it gets here too

#ifdef SHARED_BYTES
inline uint4* shared_memory() {
  static uint4 all[SHARED_BYTES / 16];
  return all;
}
#endif

// Gives what each lane of the warp has offered. A lane may offer its next before the others have read this one.
inline auto exchange(const unsigned (&mine)[6]) {
  static unsigned offers[2][THREADS][6];
  static bool turns[THREADS];
  auto all = offers[turns[threadIdx.x] ^= 1];
  memcpy(all[threadIdx.x], mine, sizeof mine);
  wait_for_other_lanes();
  return all + threadIdx.x / 32 * 32;
}

inline void __syncwarp() { exchange({}); }
inline unsigned from_four_lanes_on(unsigned word) { return exchange({word})[min(threadIdx.x % 32 + 4, 31u)][0]; }
inline int from_lane_xor(int value, int mask) { return exchange({(unsigned)value})[threadIdx.x % 32 ^ mask][0]; }
inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
inline int bit_length(int value) { return 32 - __builtin_clz(value); }

template <bool SIGNED>
int dot4(unsigned bytes, unsigned weights, int sum) {
#pragma GCC unroll 4
  for (int i = 0; i < 32; i += 8)
    sum += (SIGNED ? (signed char)(bytes >> i) : (unsigned char)(bytes >> i)) * (signed char)(weights >> i);
  return sum;
}

template <bool SIGNED>
int dot2(unsigned bytes, bool is_high, unsigned weights, int sum) {
  for (int i = 0; i < 2; i++) sum += dot4<SIGNED>(bytes, 1 << 8 * (2 * is_high + i), 0) * (short)(weights >> 16 * i);
  return sum;
}

inline void atomicAdd(int* total, int value) { *total += value; }

inline void load_tiles(unsigned (&words)[4], const void* row) {
  uint4 own = *(const uint4*)row;
  auto all = exchange({own.x, own.y, own.z, own.w});
  for (int i = 0; i < 4; i++) words[i] = all[8 * i + threadIdx.x % 32 / 4][threadIdx.x % 4];
}

// The layout of mma.m16n8k32: lane 4g + t holds rows g and g + 8 of A, column g of B, and columns 2t and 2t + 1 of C.
template <bool SIGNED>
void multiply_tiles(int (&sums)[4], const unsigned* top, const unsigned* bottom, unsigned b0, unsigned b1) {
  int lane = threadIdx.x % 32;
  auto all = exchange({top[0], top[1], bottom[0], bottom[1], b0, b1});
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 8; k++) {
      unsigned a = all[lane / 4 * 4 + k / 2][i / 2 * 2 + k % 2], b = all[(lane % 4 * 2 + i % 2) * 4 + k / 2][4 + k % 2];
      sums[i] = dot4<SIGNED>(a, b, sums[i]);
    }
}

template <bool SIGNED>
void multiply_half_tiles(int (&sums)[4], unsigned top, unsigned bottom, unsigned b) {
  unsigned tops[2] = {top}, bottoms[2] = {bottom};
  multiply_tiles<SIGNED>(sums, tops, bottoms, b, 0);
}

// A long double holds the exact result wherever that is near a byte's range.
inline int multiply_add_down(int a, int b, int c) {
  long double exact = (long double)bits<float>(a) * bits<float>(b) + bits<float>(c);
  float nearest = exact;
  return bits<int>(nearest) + (nearest > exact ? (exact < 0 ? 1 : -1) : 0);
}

inline int high_word(int a, int b, long long addend) { return ((long long)a * b + addend) >> 32; }
inline unsigned unsigned_high_word(unsigned a, unsigned b, long long addend) { return ((unsigned long long)a * b + addend) >> 32; }

inline unsigned __vmaxu4(unsigned a, unsigned b) {
  unsigned result = 0;
  for (int i = 0; i < 32; i += 8) result |= max(a & 255u << i, b & 255u << i);
  return result;
}
inline unsigned __vmaxs4(unsigned a, unsigned b) { return __vmaxu4(a ^ 0x80808080, b ^ 0x80808080) ^ 0x80808080; }

template <bool SIGNED>
unsigned saturate2(int first, int second, unsigned above) {
  auto byte = [](int value) { return min(max(value, SIGNED ? -128 : 0), SIGNED ? 127 : 255) & 255; };
  return above << 16 | byte(second) << 8 | byte(first);
}

template <bool SIGNED>
int byte_of(unsigned word, int index) { return SIGNED ? (signed char)(word >> 8 * index) : (unsigned char)(word >> 8 * index); }

template <bool SIGNED, bool ENTRY_SIGNED>
int look_up(const void* table, int value) { return byte_of<ENTRY_SIGNED>(((const unsigned char*)table)[saturate2<SIGNED>(value, 0, 0)], 0); }

inline void wait_for_input() {}

// Calls a kernel that has parameters of its own, with a value of 64 bits for each.
template <class... Parameters>
void call_with(void (*kernel)(Parameters...), const long long* values) {
  struct InOrder { InOrder(void (*kernel)(Parameters...), Parameters... each) { kernel(each...); } };
  InOrder{kernel, (Parameters)*values++...};
}

static void (*entry)(void*, void*, void*, void*, int, void*);
static void** pointers;
static int sample_count;

static void run_lane() {
  for (;;) {
    wait_for_other_lanes();
    entry(pointers[0], pointers[1], pointers[2], pointers[3], sample_count, pointers[4]);
    running[threadIdx.x / 32] &= ~(1u << threadIdx.x % 32);
  }
}

static void start_lane(int lane) {
  static char stacks[THREADS][1 << 17];
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[lane], 0, sizeof stacks[lane]};
  makecontext(&context, run_lane, 0);
  threadIdx.x = lane;
  if (!_setjmp(scheduler)) setcontext(&context);
}

static bool is_any_running() {
  for (unsigned lanes : running)
    if (lanes) return true;
  return false;
}

extern "C" void launch(decltype(entry) kernel, int blocks, void** arguments, int samples) {
  entry = kernel, pointers = arguments, sample_count = samples, gridDim.x = blocks;
  for (int lane = 0; lane < THREADS; lane++) start_lane(lane);
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    memset(running, 255, sizeof running);
    do
      for (int warp = 0; warp < THREADS / 32; warp++)
        for (waiting[warp] = 0; running[warp] & ~waiting[warp];)
          for (int lane = 0; lane < 32; lane++)
            if ((running[warp] & ~waiting[warp]) >> lane & 1) threadIdx.x = 32 * warp + lane, switch_to(lanes[threadIdx.x], scheduler);
    while (is_any_running());
  }
}
