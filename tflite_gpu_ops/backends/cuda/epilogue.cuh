// The packed epilogue of backends/packing.py, for integer accumulators and 8-bit results.
// Form is a struct of constants, which layer.py describes.

struct Channel {
  int bias, zero_point, multiplier, shift, left, away;
  long long wide;
};

DEVICE int wrapping_add(int a, int b) { return (int)((unsigned)a + (unsigned)b); }

DEVICE int fixed_point(int a, const Channel& c) {
  a = (int)((unsigned)a << c.left);
  long long product = (long long)a * c.multiplier + c.wide - (a < 0 ? (long long)c.away << 31 : 0);
  return wrapping_add((int)(product >> c.shift), c.zero_point);
}

template <class Form>
DEVICE int scale(int a, const Channel& c, int mask) {
  if (Form::scaling == SCALING_LINE) return multiply_add_down(Form::masks ? a >> c.shift : a, c.multiplier, c.zero_point);
  if (Form::masks) a &= mask;
  if (Form::scaling == SCALING_HIGH_WORD)
    return high_word(a, c.multiplier, c.wide - (Form::rounds_negatives ? a & 0x80000000u : 0)) >> c.shift;
  if (Form::scaling == SCALING_FLOAT32) {
    // Adding 1.5 * 2^23 rounds to even, at several times the rate of a conversion.
    float product = __fmul_rn((float)a, __int_as_float(c.multiplier));
    if (!Form::has_small_products) product = fminf(fmaxf(product, -1024.f), 1024.f);
    return __float_as_int(__fadd_rn(product, 12582912.f)) + (c.zero_point - 0x4b400000);
  }
  if (Form::scaling == SCALING_FLOAT64) {
    double rounded = round(__dmul_rn((double)a, __longlong_as_double(c.wide)));
    return wrapping_add(fabs(rounded) < 2147483648.0 ? (int)rounded : (int)0x80000000u, c.zero_point);
  }
  return fixed_point(a, c);
}

// Finishes COUNT neighbouring channels, four at a time. The compiler drops the loads that the form does not need.
template <class Form, int COUNT>
struct Epilogue {
  const int* words;
  Channel channels[COUNT], sum;
  int low, high, sum_low, sum_high, first, second, offset, shift, zero_point, mask;
  int zero;  // which the compiler cannot know, so that it keeps copies in registers instead of making them at each use

  DEVICE Epilogue(const int* words, int first_channel) : words(words), zero(words[WORD_ZERO]) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) {
      int rows[ROW_AWAY + 1][4];
#pragma unroll
      for (int row = 0; row <= ROW_AWAY; row++) {
        int4 four = *(const int4*)(words + WORD_ROWS + row * Form::row_length + first_channel + i);
        rows[row][0] = four.x, rows[row][1] = four.y, rows[row][2] = four.z, rows[row][3] = four.w;
      }
#pragma unroll
      for (int j = 0; j < 4; j++) channels[i + j] = channel(&rows[0][j], 4);
    }
#pragma unroll
    for (int i = 1; i < COUNT * Form::has_one_scale; i++)  // which saves registers
      channels[i].multiplier = channels[0].multiplier, channels[i].shift = channels[0].shift, channels[i].zero_point = channels[0].zero_point;
    sum = channel(words + WORD_SUM_ROWS, 1);
    constexpr int least = Form::value_signed ? -128 : 0;
    low = Form::clamps ? words[WORD_LOW] : least, high = Form::clamps ? words[WORD_HIGH] : least + 255;
    mask = words[WORD_MASK];
    sum_low = words[WORD_SUM_LOW], sum_high = words[WORD_SUM_HIGH];
    first = words[WORD_SUM_FIRST], second = words[WORD_SUM_SECOND];
    offset = words[WORD_SUM_OFFSET], shift = words[WORD_SUM_SHIFT], zero_point = Form::moves_sum ? words[WORD_SUM_ZERO_POINT] : 0;
  }

  static DEVICE Channel channel(const int* rows, int length) {
    unsigned long long upper = (unsigned)rows[ROW_WIDE_HIGH * length], lower = (unsigned)rows[ROW_WIDE_LOW * length];
    return {rows[ROW_BIAS * length],  rows[ROW_ZERO_POINT * length], rows[ROW_MULTIPLIER * length],
            rows[ROW_SHIFT * length], rows[ROW_LEFT * length],       rows[ROW_AWAY * length],
            (long long)(upper << 32 | lower)};
  }

  DEVICE int add(int a, int b) const {
    if (Form::addition == ADDITION_LINEAR) return ((a * first + b * second + offset) >> shift) + zero_point;
    return fixed_point(words[WORD_FIRST_TABLE + (a & 255)] + words[WORD_SECOND_TABLE + (b & 255)], sum);
  }

  DEVICE int bias(int channel) const { return Form::adds_bias ? channels[channel].bias : 0; }

  // Four bytes, of the channels `start + i * step`. The sums include their biases.
  DEVICE unsigned finish(const int (&sums)[4], int start, int step, unsigned residual = 0) const {
    int v[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      v[i] = scale<Form>(sums[i], channels[start + i * step], mask);
      if (Form::clamps || Form::addition || Form::looks_up) v[i] = min(max(v[i], low), high);  // otherwise packing saturates
      if (Form::addition) v[i] = add(v[i], byte_of<Form::value_signed>(residual, i));
      if (Form::addition && (Form::clamps_sum || Form::looks_up)) v[i] = min(max(v[i], sum_low), sum_high);
      if (Form::looks_up) v[i] = ((const u8*)(words + WORD_TABLE))[v[i] & 255];
    }
    constexpr bool is_signed = Form::value_signed && !Form::looks_up;
    return saturate2<is_signed>(v[0], v[1], saturate2<is_signed>(v[2], v[3], 0));
  }
};
