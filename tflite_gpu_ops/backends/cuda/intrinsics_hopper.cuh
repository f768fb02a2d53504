// The PTX that only sm_90a has: mbarriers, asynchronous copies and wgmma.
typedef unsigned long long Barrier;

DEVICE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// A swizzle repeats every 1,024 bytes.
DEVICE u8* aligned_shared_memory() {
  extern __shared__ __align__(1024) u8 aligned[];
  return aligned;
}

// The value of that lane among this thread's LANES neighbours.
template <int LANES, class Value>
DEVICE Value from_neighbour(Value value, int lane) { return __shfl_sync(~0u, value, lane, LANES); }

// The compiler then knows that the lanes agree, and keeps what follows from it in uniform registers.
DEVICE int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

DEVICE void sync_warpgroup(int index) { asm volatile("bar.sync %0, 128;" ::"r"(index + 1) : "memory"); }

DEVICE void init_barrier(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DEVICE void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Until the latest phase of that parity is complete. A new barrier counts as past a phase of parity 1.
DEVICE void wait_for_phase(Barrier* barrier, int parity) {
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
               ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// The barrier's phase lasts until the bytes have come.
DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier* barrier) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%3], %2;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(barrier)) : "memory");
}

template <int BYTES>
DEVICE void copy_async(void* to, const void* from) {
  if constexpr (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(BYTES) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// It does not wait for them.
DEVICE void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Orders what threads wrote to shared memory before what wgmma and bulk copies do there.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Four transposed 8x8 matrices of byte pairs. Each lane names one row of 16 bytes.
DEVICE void load_transposed(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(row)) : "memory");
}

DEVICE void store_transposed(const unsigned (&words)[4], void* row) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0,%1,%2,%3};"
               ::"r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(shared_address(row)) : "memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until only the latest PENDING commits are in flight. With none, the sums may be read.
template <int PENDING, int COUNT>
DEVICE void wait_for_products(int (&sums)[COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
#pragma unroll
  for (int i = 0; i < (PENDING ? 0 : COUNT); i++) asm volatile("" : "+r"(sums[i])::"memory");
}

#ifdef WGMMA
// Starts sums (+)= 64x32 int8 weights times 32 input bytes of each of 2 * COUNT pixels.
// The instruction names every sum, so wgmma.py writes it out as WGMMA.
template <bool SIGNED, int COUNT>
DEVICE void multiply_async(int (&sums)[COUNT], unsigned long long weights, unsigned long long pixels, bool adds) {
  if (SIGNED) WGMMA("s8");
  else WGMMA("u8");
}
#endif
