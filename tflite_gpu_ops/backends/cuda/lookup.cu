// Looks each byte up in its channel's table, and may add a residual. The result is taken in lines of 128 bytes, a word for
// each lane. Its channels repeat after CHUNKS lines, a period. A block takes the same line of many periods, so each lane keeps
// its input and its four channels, whose tables lie in a bank of shared memory that no other lane reads.
#define WARPS (THREADS / 32)
#define PERIOD (CHUNKS * 128)

// Where a word of the first period is read and written, and how far on the next period's is read.
struct alignas(16) Column { unsigned input, x_offset, x_step, y_offset; };
struct Addition { int first, second, offset, shift, zero_point, low, high; };

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    lookup(PARAMETERS, const u8* other, u8* y, const Column* columns, const unsigned* tables, const Addition* addition, int samples) {
  __shared__ unsigned entries[256][32];  // from the last byte to the first, since dot4 can multiply by -128 but not by 128
  unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_word = blockIdx.x % CHUNKS * 32, word = first_word + lane;
  const Column column = columns[word];
  const Addition sum = ADDS ? *addition : Addition();
#pragma unroll
  for (int i = 0; i < 256 / WARPS; i++) entries[255 - warp - i * WARPS][lane] = tables[(warp + i * WARPS) * TABLE_WORDS + word % TABLE_WORDS];
  const u8 *inputs[] = {INPUTS}, *x = inputs[0];
#pragma unroll
  for (int i = 1; i < sizeof inputs / sizeof x; i++) x = column.input == i ? inputs[i] : x;
  __syncthreads();
  wait_for_input();

  auto periods_with = [&](unsigned word) -> int { return (samples * SIZE - 4 * word + (PERIOD - 1)) / PERIOD; };
  int teams = gridDim.x / CHUNKS;
#pragma unroll 1
  for (int period = (warp * teams + blockIdx.x / CHUNKS) * LINES; period < periods_with(first_word); period += WARPS * teams * LINES) {
    const u8 *from = x + (column.x_offset + period * column.x_step), *beside = other + (4 * word + period * PERIOD);
    u8* to = y + (column.y_offset + period * Y_STEP);
    int lines = periods_with(word) - period;
    unsigned bytes[LINES], residuals[LINES];
#pragma unroll
    for (int line = 0; line < LINES; line++) {
      load_piece<4>(bytes, line, from + (unsigned long long)column.x_step * line, line < lines, 0);
      load_piece<4>(residuals, line, beside + line * PERIOD, ADDS && line < lines, 0);
    }
    __syncwarp();  // or else the compiler puts off some loads until the first have arrived
#pragma unroll
    for (int line = 0; line < LINES; line++) {
      int v[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const u8* entry = (const u8*)entries + dot4<false>(bytes[line], 0x80u << 8 * i, 255 * 128 + 4 * lane) + i;
        v[i] = ADDS_SIGNED ? (int)*(const signed char*)entry : (int)*entry;
        int total = v[i] * sum.first + byte_of<ADDS_SIGNED>(residuals[line], i) * sum.second + sum.offset;
        if (ADDS) v[i] = min(max((total >> sum.shift) + sum.zero_point, sum.low), sum.high);
      }
      bytes[line] = __byte_perm(__byte_perm(v[0], v[1], 0x40), __byte_perm(v[2], v[3], 0x40), 0x5410);
      if (line < lines) store_piece<4>(bytes, line, to + line * Y_STEP);
    }
  }
}
