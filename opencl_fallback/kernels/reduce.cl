// Each x thread owns one sum. The y threads share its terms, and meet in local memory.

kernel void run(INPUT(x), EPILOGUE, INPUT(kept), int kept_rank, INPUT(summed), int summed_rank, int outputs, int terms,
                local Value* parts) {
  OPEN_EPILOGUE;
  const int output = get_global_id(0), owners = get_local_size(0), owner = get_local_id(0);
  const int start = locate(AT(kept), kept_rank, min(output, outputs - 1)).x;
#define EACH_TERM for (int term = get_local_id(1); term < terms; term += get_local_size(1))
#define TERM load(X_TYPE, AT(x), start + locate(AT(summed), summed_rank, term).x)
#if SUMS_FLOATS
  float2 compensated = 0;
  EACH_TERM compensated = compensated_sum(compensated, TERM);
  float sum = compensated.x;
#else
  uint sum = 0;
  EACH_TERM sum += TERM;
#endif
  parts[get_local_id(1) * owners + owner] = sum;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(1) > 0 || output >= outputs) return;
  for (int part = 1; part < get_local_size(1); part++) sum += parts[part * owners + owner];
  finish_one((Value)sum, output);
}
