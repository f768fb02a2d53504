// A thread computes one output slice in ROWS rows. Weights are [taps, slices, 4], less their zero point,
// or with CODE_BITS the arrays of `PackedFilters`.

#if KERNEL_SIZE
#define EACH_TAP(i, size) REPEAT(i, KERNEL_SIZE)
#else
#define EACH_TAP(i, size) for (int i = 0; i < size; i++)
#endif

static inline Value4 load_inputs(Source x, int pixel, int channel, int multiplier, int lanes) {
  if (!HAS_MULTIPLIER) return load_slice(X_TYPE, Y_ALIGNED, x, pixel + channel, lanes);
  const int4 at = pixel + (channel + min((int4)(0, 1, 2, 3), (int4)(lanes - 1))) / multiplier;
  return (Value4)(load(X_TYPE, x, at.x), load(X_TYPE, x, at.y), load(X_TYPE, x, at.z), load(X_TYPE, x, at.w));
}

static inline Value4 load_weights(Source weights, Source zeros, Source scales, int tap, int pitch, int channel) {
#if !CODE_BITS
  return JOIN(load4_, WEIGHT_TYPE)(weights, tap * pitch + channel);
#else
  const int bit = tap * CODE_BITS;
  const int4 codes = load4_u8(weights, (bit >> 3) * pitch + channel) << (32 - CODE_BITS - (bit & 7)) >> (32 - CODE_BITS);
#if SUMS_FLOATS
  return (convert_float4(codes) - (HAS_ZEROS ? load4_f32(zeros, channel) : 0.0f)) * load4_f32(scales, channel);
#else
  return codes;
#endif
#endif
}

kernel void run(INPUT(x), INPUT(weights), INPUT(zeros), INPUT(scales), INPUT(bias), EPILOGUE, WINDOW, int images,
                int zero_point) {
  OPEN_EPILOGUE;
  const int slices = ceil_div(out_channels, 4);
  int image = get_global_id(0);
  const int channel = 4 * next_digit(&image, slices), lanes = out_channels - channel;
  const int left = next_digit(&image, out_width), top = next_digit(&image, ceil_div(out_height, ROWS)) * ROWS;
  if (image >= images) return;

  Value4 sums[ROWS];
  REPEAT(r, ROWS) sums[r] = 0;
  EACH_TAP(tap_y, kernel_height) {
    EACH_TAP(tap_x, kernel_width) {
      const int column = left * stride_x + tap_x * dilation_x - pad_left;
      const Value4 w = load_weights(AT(weights), AT(zeros), AT(scales), tap_y * kernel_width + tap_x, 4 * slices, channel);
      REPEAT(r, ROWS) {
        const int row = (top + r) * stride_y + tap_y * dilation_y - pad_top;
        const int pixel = ((image * height + row) * width + column) * channels;
        Value4 v = (Value)zero_point;
        if (within(row, height) && within(column, width))
          v = load_inputs(AT(x), pixel, channel, out_channels / channels, lanes);
        sums[r] = multiply_add(v - (Value)zero_point, w, sums[r]);
      }
    }
  }
  REPEAT(r, ROWS) if (top + r < out_height) {
    const int pixel = (image * out_height + top + r) * out_width + left;
    finish(with_bias(sums[r], channel, lanes), channel, pixel * out_channels + channel, lanes);
  }
}
