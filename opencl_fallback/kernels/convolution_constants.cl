// A thread computes all outputs of a pixel, and reads the weights from constant memory in the order of their use.

#if STORAGE == STORAGE_CONSTANT
#define SPACE constant
#else
#define SPACE global const
#endif
#if HAS_HALF_WEIGHTS
#define NEXT_WEIGHTS vloada_half4(next++, (SPACE half*)AT(weights))
#else
#define NEXT_WEIGHTS ((SPACE Value4*)AT(weights))[next++]
#endif
#define OUT_SLICES ((OUT_CHANNELS + 3) / 4)

static inline Value lane_sum(Value4 a) { return a.x + a.y + a.z + a.w; }

kernel void run(INPUT(x), SPACE uchar* restrict weights_buffer, uint weights_start, INPUT(bias), EPILOGUE, WINDOW,
                int pixels, int zero_point) {
  OPEN_EPILOGUE;
  const int pixel = get_global_id(0);
  if (pixel >= pixels) return;
  int image = pixel, next = 0;
  const int left = next_digit(&image, out_width) * stride_x - pad_left;
  const int top = next_digit(&image, out_height) * stride_y - pad_top;

  Value4 sums[OUT_SLICES];
  REPEAT(o, OUT_SLICES) sums[o] = 0;
  for (int channel = 0; channel < channels; channel += 4) {
    const int lanes = channels - channel;
    for (int tap_y = 0; tap_y < kernel_height; tap_y++) {
      for (int tap_x = 0; tap_x < kernel_width; tap_x++) {
        const int row = top + tap_y * dilation_y, column = left + tap_x * dilation_x;
        Value4 v = 0;
        if (within(row, height) && within(column, width)) {
          const int at = ((image * height + row) * width + column) * channels + channel;
          v = load_slice(X_TYPE, X_ALIGNED, AT(x), at, lanes) - (Value)zero_point;
        }
        REPEAT(o, OUT_SLICES) {
#if INPUTS_INNERMOST
          Value4 dots = 0;
          dots.x = lane_sum(v * NEXT_WEIGHTS);
          if (4 * o + 1 < OUT_CHANNELS) dots.y = lane_sum(v * NEXT_WEIGHTS);
          if (4 * o + 2 < OUT_CHANNELS) dots.z = lane_sum(v * NEXT_WEIGHTS);
          if (4 * o + 3 < OUT_CHANNELS) dots.w = lane_sum(v * NEXT_WEIGHTS);
          sums[o] += dots;
#else
          sums[o] = multiply_add(NEXT_WEIGHTS, v.xxxx, sums[o]);
          if (lanes > 1) sums[o] = multiply_add(NEXT_WEIGHTS, v.yyyy, sums[o]);
          if (lanes > 2) sums[o] = multiply_add(NEXT_WEIGHTS, v.zzzz, sums[o]);
          if (lanes > 3) sums[o] = multiply_add(NEXT_WEIGHTS, v.wwww, sums[o]);
#endif
        }
      }
    }
  }
  REPEAT(o, OUT_SLICES) {
    const int lanes = OUT_CHANNELS - 4 * o;
    finish(with_bias(sums[o], 4 * o, lanes), 4 * o, pixel * OUT_CHANNELS + 4 * o, lanes);
  }
}
