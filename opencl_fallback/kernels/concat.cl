// Joins rows of bytes. An input's row is `width` long, and a shared input has a `step` of 0 between samples.
// One launch takes up to eight inputs, and writes from `start` on in each of the result's rows.

#define PART(n) INPUT(x##n), int width##n, int step##n
#define ROW_OF(n) (AT(x##n) + sample * step##n + row * width##n)
#define EACH_PART(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7)

kernel void run(PART(0), PART(1), PART(2), PART(3), PART(4), PART(5), PART(6), PART(7), OUTPUT(y), int samples,
                int rows, int out_width, int start, int span, int unit) {
  int sample = get_global_id(0);
#ifdef ANY_CHANNELS
  int at = 0;
#else
  int at = unit * next_digit(&sample, span / unit);
#endif
  const int row = next_digit(&sample, rows);
  if (sample >= samples) return;
  Destination to = AT(y) + (sample * rows + row) * out_width + start + at;

#if defined(ALIGNED_CHANNELS)
  // A thread copies one slice from either side of the border.
  move(to, at < width0 ? ROW_OF(0) + at : ROW_OF(1) + (at - width0), unit);

#elif defined(ANY_CHANNELS)
  // A thread walks all inputs of one pixel. It moves whole slices where both sides are aligned, and less elsewhere.
#define WALK(n)                                                           \
  {                                                                       \
    const int offsets = unit | width##n | out_width | (start + at);       \
    const int most = offsets & -offsets;                                  \
    for (int i = 0; i < width##n; i += most) move(to + at + i, ROW_OF(n) + i, most); \
    at += width##n;                                                       \
  }
  EACH_PART(WALK)

#else
  // A thread finds its input by the running offset.
  Source from = AT(x0);
#define FIND(n)                                  \
  if (within(at, width##n)) from = ROW_OF(n) + at; \
  at -= width##n;
  EACH_PART(FIND)
  move(to, from, unit);
#endif
}
