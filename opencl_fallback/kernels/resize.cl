// Bilinear resizing. Each output row and column comes with its two neighbours and their weights.

#if BLENDS_FLOATS
#define WEIGHT(table, at) load_f32(AT(table), at)
#define Blend4 float4
#else
#define WEIGHT(table, at) (long)load_i32(AT(table), at)
#define Blend4 long4
#endif

kernel void run(INPUT(x), OUTPUT(y), INPUT(rows), INPUT(downs), INPUT(columns), INPUT(acrosses), int images, int height,
                int width, int channels, int out_height, int out_width) {
  int image = get_global_id(0);
  const int channel = 4 * next_digit(&image, ceil_div(channels, 4)), lanes = channels - channel, pixel = image;
  const int column = next_digit(&image, out_width), row = next_digit(&image, out_height);
  if (image >= images) return;

  Blend4 total = 0, corners[4];
  REPEAT(corner, 4) {  // floats are added in LiteRT's order
    const int down = corner % 2 * out_height + row, across = corner / 2 * out_width + column;
    const int at = ((image * height + load_i32(AT(rows), down)) * width + load_i32(AT(columns), across)) * channels;
    const Blend4 v = JOIN(convert_, Blend4)(load_slice(X_TYPE, X_ALIGNED, AT(x), at + channel, lanes));
    total += v * WEIGHT(downs, down) * WEIGHT(acrosses, across);
    corners[corner] = v;
  }
#if LERPS
  const float4 top = corners[0] + (corners[2] - corners[0]) * WEIGHT(acrosses, out_width + column);
  const float4 bottom = corners[1] + (corners[3] - corners[1]) * WEIGHT(acrosses, out_width + column);
  const float4 result = top + (bottom - top) * WEIGHT(downs, out_height + row);
#elif SUMS_FLOATS
  const float4 result = total;
#elif BLENDS_FLOATS
  const int4 result = convert_int4(total + 0.5f);
#else
  const long4 negative = TIES_AWAY ? total >> 63 : (long4)(0);
  const int4 result = convert_int4((total + (1L << (FRACTION_BITS - 1)) + negative) >> FRACTION_BITS);
#endif
  store_slice(X_TYPE, X_ALIGNED, AT(y), pixel * channels + channel, result, lanes);
}
