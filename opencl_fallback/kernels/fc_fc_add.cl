// Each x thread owns an output slice of one row. The y threads share the input slices, and meet in local memory.

#if IN_TEXTURE
#define MATRIX(name) read_only image2d_t name
#define PASS_MATRIX(name) name
constant sampler_t nearest = NEAREST;
#if IS_QUANTIZED
#define WEIGHTS(lane) convert_float4(read_imagei(w, nearest, (int2)(4 * s + lane, slice)) - zero_point)
#else
#define WEIGHTS(lane) read_imagef(w, nearest, (int2)(4 * s + lane, slice))
#endif
#else
#define MATRIX(name) INPUT(name)
#define PASS_MATRIX(name) name##_buffer, name##_start
#define WEIGHTS(lane) \
  convert_float4(JOIN(load4_, WEIGHT_TYPE)(AT(w), 16 * (s * slices + slice) + 4 * lane)) - (float)zero_point
#endif

static inline float4 product(Source x, MATRIX(w), int depth, int zero_point, int row, int slice, int slices) {
  float4 sum = 0;
  for (int s = get_local_id(1); 4 * s < depth; s += get_local_size(1)) {
    const float4 v = load_slice(X_TYPE, X_ALIGNED, x, row * depth + 4 * s, depth - 4 * s);
    sum = mad(WEIGHTS(1), v.yyyy, mad(WEIGHTS(0), v.xxxx, sum));
    sum = mad(WEIGHTS(3), v.wwww, mad(WEIGHTS(2), v.zzzz, sum));
  }
  return sum;
}

kernel void run(INPUT(x0), INPUT(x1), MATRIX(w0), MATRIX(w1), INPUT(b0), INPUT(b1), EPILOGUE, int biases, int width,
                int depth0, int depth1, float scale0, float scale1, int zero_point0, int zero_point1,
                local float4* parts) {
  OPEN_EPILOGUE;
  const int slices = ceil_div(width, 4), owners = get_local_size(0), owner = get_local_id(0);
  int row = get_group_id(0);
  const int slice = next_digit(&row, ceil_div(slices, owners)) * owners + owner, lanes = width - 4 * slice;
  float4 sum = 0, second = 0;
  if (lanes > 0) {
    sum = scale0 * product(AT(x0), PASS_MATRIX(w0), depth0, zero_point0, row, slice, slices);
    second = scale1 * product(AT(x1), PASS_MATRIX(w1), depth1, zero_point1, row, slice, slices);
  }
#if KEEPS_FINITE  // the layers are summed apart, since each is clamped
  local float4* second_parts = parts + get_local_size(1) * owners;
  second_parts[get_local_id(1) * owners + owner] = second;
#else
  sum += second;
#endif
  parts[get_local_id(1) * owners + owner] = sum;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (get_local_id(1) > 0 || lanes <= 0) return;
  for (int part = 1; part < get_local_size(1); part++) sum += parts[part * owners + owner];
  if (biases > 0) sum += gather(X_TYPE, AT(b0), 4 * slice, 1, lanes);
#if KEEPS_FINITE
  for (int part = 1; part < get_local_size(1); part++) second += second_parts[part * owners + owner];
  second += gather(X_TYPE, AT(b1), 4 * slice, 1, lanes);
  sum = clamp_floats(sum, (float2)(-FLT_MAX, FLT_MAX)) + clamp_floats(second, (float2)(-FLT_MAX, FLT_MAX));
#else
  if (biases > 1) sum += gather(X_TYPE, AT(b1), 4 * slice, 1, lanes);
#endif
  finish(sum, 0, row * width + 4 * slice, lanes);
}
