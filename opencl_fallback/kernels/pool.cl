// A thread computes one slice of one output pixel, from the cells that lie inside the image.

kernel void run(INPUT(x), EPILOGUE, WINDOW, int images) {
  OPEN_EPILOGUE;
  int image = get_global_id(0);
  const int channel = 4 * next_digit(&image, ceil_div(channels, 4)), lanes = channels - channel, pixel = image;
  const int left = next_digit(&image, out_width) * stride_x - pad_left;
  const int top = next_digit(&image, out_height) * stride_y - pad_top;
  if (image >= images) return;

  const int right = min(left + kernel_width, width), bottom = min(top + kernel_height, height);
#if SUMS_FLOATS
#define LARGER fmax  // LiteRT's maximum passes over NaN
  Value4 result = AVERAGES ? 0.0f : -INFINITY;
#else
#define LARGER max
  Value4 result = AVERAGES ? 0 : INT_MIN;
#endif
  for (int row = max(top, 0); row < bottom; row++) {
    for (int column = max(left, 0); column < right; column++) {
      const int at = ((image * height + row) * width + column) * channels + channel;
      const Value4 v = load_slice(X_TYPE, Y_ALIGNED, AT(x), at, lanes);
      result = AVERAGES ? result + v : LARGER(result, v);
    }
  }
  const int count = (bottom - max(top, 0)) * (right - max(left, 0));
#if AVERAGES && SUMS_FLOATS
  result /= (float)count;
  if (DROPS_NAN) result = fmax(result, (float4)(-INFINITY));
#elif AVERAGES
  result = (result + select((int4)(count / 2), (int4)(-(count / 2)), result < 0)) / count;
#endif
  finish(result, 0, pixel * channels + channel, lanes);
}
