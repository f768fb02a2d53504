// The PTX of the float kernel. A Value holds the bits of a float32, a float16 or a bfloat16.
typedef Piece<ELEMENT>::type Value;

DEVICE float widened(Value value) {
  if (!IS_HALF) return __int_as_float((unsigned)value << (32 - 8 * ELEMENT));
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"((unsigned short)value));
  return wide;
}

DEVICE Value narrowed(float wide) {
  if (ELEMENT == 4) return __float_as_int(wide);
  unsigned short value;
  if (IS_HALF) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(value) : "f"(wide));
  else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(value) : "f"(wide));
  return value;
}

// Starts sums (+)= 64 filters times TILE pixels, over two units. The filters are laid out as mma.sync has them, and
// their registers must not change until the product is done. The instruction names every sum, so Python writes it out.
DEVICE void start_product(float (&sums)[TILE / 2], const unsigned (&filters)[4], unsigned long long pixels, bool adds) { PRODUCT; }

// The sums may then be read.
DEVICE void finish_products(float (&sums)[ROWS][TILE / 2]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < ROWS * TILE / 2; i++) asm volatile("" : "+f"(sums[i / (TILE / 2)][i % (TILE / 2)])::"memory");
}

// The compiler would otherwise compute a factor between two products, and then wait for each.
DEVICE void settle(unsigned& word) { asm volatile("" : "+r"(word)::"memory"); }

#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif

DEVICE void sync_cluster() {
  if (CLUSTER == 1) __syncthreads();
  else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of that block of the cluster.
DEVICE const void* in_block(const void* place, int rank) {
  if (CLUSTER > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(rank));
  return place;
}
