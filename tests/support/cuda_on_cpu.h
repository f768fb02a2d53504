// Stands in for intrinsics.cuh, and for the little of CUDA that the kernels use, so that g++ can run them.
// The 32 lanes of a warp are coroutines, which meet at each tensor-core product.
#include <math.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>

#define DEVICE inline
#define __global__
#define __launch_bounds__(threads)
using std::max;
using std::min;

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

static struct { unsigned x; } blockIdx, threadIdx;
static ucontext_t scheduler, lanes[32];
inline void wait_for_other_lanes() { swapcontext(&lanes[threadIdx.x % 32], &scheduler); }

inline int dot4(unsigned bytes, unsigned weights, int sum) {
  for (int i = 0; i < 32; i += 8)
    sum += (X_SIGNED ? (signed char)(bytes >> i) : (unsigned char)(bytes >> i)) * (signed char)(weights >> i);
  return sum;
}

// The layout of mma.m16n8k32: lane 4g + t holds rows g and g + 8 of A, column g of B, and columns 2t and 2t + 1 of C.
inline void multiply_tiles(int (&sums)[4], const unsigned* top, const unsigned* bottom, unsigned b0, unsigned b1) {
  static unsigned fragments[2][32][6];
  static bool turns[32];  // a lane may write its next fragment before the others have read this one
  int lane = threadIdx.x % 32;
  auto& all = fragments[turns[lane] ^= 1];
  unsigned mine[6] = {top[0], top[1], bottom[0], bottom[1], b0, b1};
  memcpy(all[lane], mine, sizeof mine);
  wait_for_other_lanes();
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 8; k++) {
      unsigned a = all[lane / 4 * 4 + k / 2][i / 2 * 2 + k % 2], b = all[(lane % 4 * 2 + i % 2) * 4 + k / 2][4 + k % 2];
      sums[i] = dot4(a, b, sums[i]);
    }
}

inline int high_word(int a, int b, long long addend) { return ((long long)a * b + addend) >> 32; }

template <bool SIGNED>
unsigned saturate2(int first, int second, unsigned above) {
  auto byte = [](int value) { return std::clamp(value, SIGNED ? -128 : 0, SIGNED ? 127 : 255) & 255; };
  return above << 16 | byte(second) << 8 | byte(first);
}

inline void wait_for_input() {}

static void (*entry)(void*, void*, void*, void*, int, void*);
static void** pointers;
static int sample_count, running;

extern "C" void launch(decltype(entry) kernel, int blocks, void** arguments, int samples) {
  static char stacks[32][1 << 18];
  entry = kernel, pointers = arguments, sample_count = samples;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (int first = 0; first < THREADS; first += 32) {
      for (int lane = 0; lane < 32; lane++) {
        getcontext(&lanes[lane]);
        lanes[lane].uc_stack = {stacks[lane], 0, sizeof stacks[lane]}, lanes[lane].uc_link = &scheduler;
        makecontext(&lanes[lane], [] {
          entry(pointers[0], pointers[1], pointers[2], pointers[3], sample_count, pointers[4]);
          running &= ~(1u << threadIdx.x % 32);
        }, 0);
      }
      for (running = ~0; running;)
        for (int lane = 0; lane < 32; lane++)
          if (running >> lane & 1) threadIdx.x = first + lane, swapcontext(&scheduler, &lanes[lane]);
    }
}
