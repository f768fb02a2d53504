// Stands in for floats/intrinsics.cuh, after cuda_on_cpu_hopper.h. A product reads its pixels only when it is awaited.
extern "C" float fabsf(float), erfcf(float), tanhf(float);
#define erfc erfcf
#define tanh tanhf
#define IN_CLUSTERS
typedef Piece<ELEMENT>::type Value;

inline float widened(Value value) { return IS_HALF ? (float)bits<_Float16>(value) : bits<float>((unsigned)value << (32 - 8 * ELEMENT)); }

inline Value narrowed(float wide) {
  unsigned word = bits<unsigned>(wide);
  if (ELEMENT == 4) return word;
  return IS_HALF ? bits<unsigned short>((_Float16)wide) : wide != wide ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

// Tensor cores pass over the last 13 bits of a float32.
inline float as_factor(Value value) { return widened(ELEMENT == 4 ? value & ~0x1fff : value); }

struct FloatProduct { float* sums; unsigned filters[2][2][4]; unsigned long long pixels; bool adds; };
static struct { FloatProduct all[128]; int count; } float_products[THREADS];

// Lane 4g + t has word t of both units, for rows g and g + 8.
inline void start_product(float (&sums)[TILE / 2], const unsigned (&filters)[4], unsigned long long pixels, bool adds) {
  auto& own = float_products[threadIdx.x];
  require(own.count < 128);
  FloatProduct& product = own.all[own.count++] = {sums, {}, pixels, adds};
  auto all = exchange({filters[0], filters[1], filters[2], filters[3]});
  for (int i = 0; i < 16; i++) product.filters[i % 2][i / 2 % 2][i / 4] = all[threadIdx.x % 32 / 4 * 4 + i / 4][i % 4];
}

inline void finish_products(float (&)[ROWS][TILE / 2]) {
  auto& own = float_products[threadIdx.x];
  for (int n = 0; n < own.count; n++)
    for (int i = 0; i < TILE / 2; i++) {
      const FloatProduct& product = own.all[n];
      float sum = product.adds ? product.sums[i] : 0;
      for (int unit = 0; unit < 2; unit++) {
        auto a = (const Value*)product.filters[i / 2 % 2][unit];
        auto b = (const Value*)matrix_bytes(product.pixels, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, unit);
        for (int k = 0; k < 16 / ELEMENT; k++) sum += as_factor(a[k]) * as_factor(b[k]);
      }
      product.sums[i] = sum;
    }
  own.count = 0;
  meet<32>();
}

inline void settle(unsigned&) {}

// Blocks run one after another here. So each leaves a copy of its shared memory, and the grid must run twice.
alignas(16) static char left_behind[64][SHARED_BYTES];

inline void sync_cluster() {
  meet<THREADS>();
  if (CLUSTER > 1 && threadIdx.x == 0) require(blockIdx.x < 64), memcpy(left_behind[blockIdx.x], shared_memory(), SHARED_BYTES);
}

inline const void* in_block(const void* place, int rank) {
  return rank == blockIdx.x % CLUSTER ? place : left_behind[blockIdx.x / CLUSTER * CLUSTER + rank] + shared_address(place);
}
