// Stands in for halves/intrinsics.cuh, after cuda_on_cpu.h. A copy lands only when its thread waits for it.
extern "C" float tanhf(float), fabsf(float);
struct alignas(8) float2 { float x, y; };
inline float __ldg(const float* at) { return *at; }

inline float half_of(unsigned pair, int index) { return bits<_Float16>((unsigned short)(pair >> 16 * index)); }
inline float at_least(float a, float b) { return a < b ? b : a; }
inline float at_most(float a, float b) { return a > b ? b : a; }
inline float at_most_in_size(float x, float limit) { return at_most(at_least(x, -limit), limit); }

template <bool RELU>
unsigned pair_of(float first, float second) {
  auto half = [](float x) { return (unsigned)bits<unsigned short>((_Float16)(RELU ? at_least(x, 0.f) : x)); };
  return half(first) | half(second) << 16;
}

inline unsigned by_halves(float (*function)(float, float), unsigned a, unsigned b) {
  return pair_of<false>(function(half_of(a, 0), half_of(b, 0)), function(half_of(a, 1), half_of(b, 1)));
}
inline unsigned at_least(unsigned a, unsigned b) { return by_halves(at_least, a, b); }
inline unsigned at_most(unsigned a, unsigned b) { return by_halves(at_most, a, b); }
inline unsigned larger_numbers(unsigned a, unsigned b) { return by_halves(fmaxf, a, b); }

inline unsigned from_next_lane(unsigned word) { return exchange({word})[threadIdx.x % 32 ^ 1][0]; }
inline float hard_swish(float x) { return x * fminf(fmaxf(x + 3, 0), 6) / 6; }

// Lane 4g + t holds rows g and g + 8 of A, column g of B, and columns 2t and 2t + 1 of the sums.
inline void multiply_8(float (&sums)[4], const unsigned* a, unsigned b) {
  int lane = threadIdx.x % 32;
  auto all = exchange({a[0], a[1], b});
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 8; k++)
      sums[i] += half_of(all[lane / 4 * 4 + k / 2][i / 2], k % 2) *
                 half_of(all[(lane % 4 * 2 + i % 2) * 4 + k / 2][2], k % 2);
}

inline void multiply_16(float (&sums)[4], const unsigned* a, const unsigned* b) {
  multiply_8(sums, a, b[0]);
  multiply_8(sums, a + 2, b[1]);
}

template <int COUNT>
void load_tiles(unsigned* to, const uint4* row) {
  bool is_named = threadIdx.x % 32 < 8 * COUNT;
  auto all = is_named ? exchange({row->x, row->y, row->z, row->w}) : exchange({});
  for (int i = 0; i < COUNT; i++) to[i] = all[8 * i + threadIdx.x % 32 / 4][threadIdx.x % 4];
}

static struct { void* to; const void* from; int bytes; } copies[THREADS][1024];
static int copy_counts[THREADS];

template <int BYTES>
void start_copy(void* to, const void* from, bool is_present) {
  if (((long)to | (long)from) % BYTES) __builtin_trap();
  memset(to, 255, BYTES);
  copies[threadIdx.x][copy_counts[threadIdx.x]++] = {to, is_present ? from : nullptr, BYTES};
}

inline void wait_for_copies() {
  for (int& count = copy_counts[threadIdx.x]; count; count--) {
    auto copy = copies[threadIdx.x][count - 1];
    copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
  }
}
