// MATRIX m MATRIXᵀ for the 36 products m of each tile. A thread makes ROWS of a tile's four rows, for one slice.

constant float transform[4][6] = MATRIX;

kernel void run(INPUT(x), INPUT(weights), INPUT(bias), EPILOGUE, WINDOW, INPUT(products), int images, int output_step,
                int row_step, int column_step, int input_step) {
  OPEN_EPILOGUE;
  const int across = ceil_div(out_width, 4), tiles = ceil_div(out_height, 4) * across;
  int image = get_global_id(0);
  const int channel = 4 * next_digit(&image, ceil_div(out_channels, 4)), lanes = out_channels - channel;
  const int tile = next_digit(&image, tiles), first = next_digit(&image, 4 / ROWS) * ROWS;
  if (image >= images) return;
  const int top = tile / across * 4, left = tile % across * 4;

  for (int r = first; r < min(first + ROWS, out_height - top); r++) {
    float4 line[6];
    REPEAT(j, 6) {
      line[j] = 0;
      for (int i = 0; i < 6; i++) {
        const int at = ((image * 36 + 6 * i + j) * tiles + tile) * out_channels + channel;
        line[j] = mad(load_slice(f32, Y_ALIGNED, AT(products), at, lanes), (float4)(transform[r][i]), line[j]);
      }
    }
    for (int c = 0; c < min(4, out_width - left); c++) {
      float4 sum = 0;
      REPEAT(j, 6) sum = mad(line[j], (float4)(transform[c][j]), sum);
      // The transforms spread NaN and infinities over the whole tile, so such a result is summed again, directly.
      if (!all(isfinite(sum))) {
        sum = 0;
        for (int tap = 0; tap < 9; tap++) {
          const int row = top + r + tap / 3 - pad_top, column = left + c + tap % 3 - pad_left;
          const int filter = channel * output_step + tap / 3 * row_step + tap % 3 * column_step;
          for (int i = 0; i < channels && within(row, height) && within(column, width); i++) {
            const float v = load(X_TYPE, AT(x), ((image * height + row) * width + column) * channels + i);
            sum += v * gather(X_TYPE, AT(weights), filter + i * input_step, output_step, lanes);
          }
        }
      }
      const int pixel = (image * out_height + top + r) * out_width + left + c;
      finish(with_bias(sum, channel, lanes), channel, pixel * out_channels + channel, lanes);
    }
  }
}
