// Packs weights into any layout. A thread makes one vector of four lanes, which are inputs or outputs.
//
// The rows of `table` hold (size, output, input, tap, matrix, group): first the weights' sizes, then their strides,
// where this pass starts, and the step between lanes. Then come the layout's axes, innermost first.

#if TO_TEXTURE
#define PACKED write_only image2d_t packed
#else
#define PACKED OUTPUT(packed)
#endif

static inline Value weight(Source weights, int8 at, int8 sizes, int8 strides, int offset) {
  if (at.s1 >= sizes.s1 || at.s2 >= sizes.s2) return 0;
  at *= strides;
  return load(X_TYPE, weights, at.s1 + at.s2 + at.s3 + at.s4 + at.s5) - offset;
}

kernel void run(INPUT(x), PACKED, INPUT(table), int rank, int vectors, int first_vector, int texture_width, int offset) {
  const int vector = get_global_id(0);
  if (vector >= vectors) return;
  global const int8* rows = (global const int8*)AT(table);
  int8 at = rows[2];
  int matrix = vector;
  for (int axis = 4; axis < 4 + rank; axis++) at += next_digit(&matrix, rows[axis].s0) * rows[axis];
  at.s4 = matrix;
#define LANE(lane) weight(AT(x), at + lane * rows[3], rows[0], rows[1], offset)
  const Value4 lanes = (Value4)(LANE(0), LANE(1), LANE(2), LANE(3));
#if TO_TEXTURE && SUMS_FLOATS
  write_imagef(packed, (int2)(vector % texture_width, vector / texture_width), lanes);
#elif TO_TEXTURE
  write_imagei(packed, (int2)(vector % texture_width, vector / texture_width), lanes);
#else
  JOIN(store4_, WEIGHT_TYPE)(AT(packed), 4 * (first_vector + vector), lanes);
#endif
}
