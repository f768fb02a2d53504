// MATRIX d MATRIXᵀ for patches d of SIZE², from [images, height, width, channels] to [images, 36, tiles, channels].
// A thread makes ROWS of a tile's six rows, for one slice. Filters go through it too, as images of one tile.

constant float transform[6][SIZE] = MATRIX;

kernel void run(INPUT(x), OUTPUT(y), int images, int height, int width, int channels, int down, int across,
                int pad_top, int pad_left, int image_step, int row_step, int column_step, int channel_step) {
  int image = get_global_id(0);
  const int channel = 4 * next_digit(&image, ceil_div(channels, 4)), lanes = channels - channel;
  const int tile = next_digit(&image, down * across), first = next_digit(&image, 6 / ROWS) * ROWS;
  if (image >= images) return;

  float4 patch[SIZE][SIZE];
  for (int i = 0; i < SIZE; i++) {
    for (int j = 0; j < SIZE; j++) {
      const int row = tile / across * 4 + i - pad_top, column = tile % across * 4 + j - pad_left;
      const int at = image * image_step + row * row_step + column * column_step + channel * channel_step;
      const bool is_inside = within(row, height) && within(column, width);
      patch[i][j] = is_inside ? gather(X_TYPE, AT(x), at, channel_step, lanes) : (float4)(0);
    }
  }
  for (int r = first; r < first + ROWS; r++) {
    float4 line[SIZE];
    REPEAT(j, SIZE) {
      line[j] = 0;
      REPEAT(i, SIZE) line[j] = mad(patch[i][j], (float4)(transform[r][i]), line[j]);
    }
    for (int c = 0; c < 6; c++) {
      float4 cell = 0;
      REPEAT(j, SIZE) cell = mad(line[j], (float4)(transform[c][j]), cell);
      const int at = ((image * 36 + 6 * r + c) * down * across + tile) * channels + channel;
      store_slice(f32, X_ALIGNED, AT(y), at, cell, lanes);
    }
  }
}
