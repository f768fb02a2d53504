// A 1x1 convolution as products of small matrices. OpenCL has no SIMD-group matrices, so a work group of up to 8x8
// threads keeps them in local memory. A thread computes four pixels of one output slice.

#define DEPTH 8

kernel void run(INPUT(x), INPUT(weights), INPUT(bias), EPILOGUE, int pixels, int channels, int out_channels,
                int output_step, int input_step) {
  OPEN_EPILOGUE;
  local float4 x_tile[DEPTH][8], weight_tile[DEPTH][8];
  const int across = get_local_size(0), down = get_local_size(1), column = get_local_id(0), row = get_local_id(1);
  int tile = get_group_id(0);
  const int channel = 4 * (next_digit(&tile, ceil_div(out_channels, 4 * across)) * across + column);
  const int pixel = 4 * (tile * down + row), lanes = out_channels - channel;

  float4 sums[4] = {(float4)(0), (float4)(0), (float4)(0), (float4)(0)};
  for (int start = 0; start < channels; start += DEPTH) {
    const int depth = min(DEPTH, channels - start);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = column; k < depth && pixel < pixels; k += across)
      x_tile[k][row] = gather(X_TYPE, AT(x), pixel * channels + start + k, channels, pixels - pixel);
    for (int k = row; k < depth && lanes > 0; k += down)
      weight_tile[k][column] =
          gather(X_TYPE, AT(weights), channel * output_step + (start + k) * input_step, output_step, lanes);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = 0; k < depth && pixel < pixels && lanes > 0; k++) {
      const float4 v = x_tile[k][row], w = weight_tile[k][column];
      sums[0] = mad(w, v.xxxx, sums[0]);
      sums[1] = mad(w, v.yyyy, sums[1]);
      sums[2] = mad(w, v.zzzz, sums[2]);
      sums[3] = mad(w, v.wwww, sums[3]);
    }
  }
  REPEAT(p, 4) if (pixel + p < pixels && lanes > 0)
    finish(with_bias(sums[p], channel, lanes), channel, (pixel + p) * out_channels + channel, lanes);
}
