// A product of two stacks of strided matrices. A thread computes four rows and four columns of one.

#define MATRIX(name) int name##_first, int name##_row, int name##_column

// Where a matrix starts in the three tensors. An axis of the stack is a size and three strides; the last has no end.
static inline int3 locate(Source table, int rank, int index) {
  global const int4* axes = (global const int4*)table;
  int3 offsets = 0;
  for (int axis = 0; axis < rank - 1; axis++) offsets += next_digit(&index, axes[axis].x) * axes[axis].yzw;
  return offsets + index * axes[rank - 1].yzw;
}

kernel void run(INPUT(x), INPUT(right), EPILOGUE, INPUT(stack), int rank, int matrices, int rows, int depth, int columns,
                MATRIX(a), MATRIX(b), MATRIX(c), int left_zero, int right_zero) {
  OPEN_EPILOGUE;
  int matrix = get_global_id(0);
  const int column = 4 * next_digit(&matrix, ceil_div(columns, 4)), top = 4 * next_digit(&matrix, ceil_div(rows, 4));
  if (matrix >= matrices) return;
  const int3 start = locate(AT(stack), rank, matrix) + (int3)(a_first, b_first, c_first);
  const int lanes = columns - column;

  Value4 sums[4];
  REPEAT(r, 4) sums[r] = 0;
  for (int k = 0; k < depth; k++) {
    const int at = start.y + k * b_row + column * b_column;
    const Value4 across = gather(RIGHT_TYPE, AT(right), at, b_column, lanes) - (Value)right_zero;
    REPEAT(r, 4) {
      const Value own = load(X_TYPE, AT(x), start.x + min(top + r, rows - 1) * a_row + k * a_column) - left_zero;
      sums[r] = multiply_add((Value4)(own), across, sums[r]);
    }
  }
  REPEAT(r, 4) {
    const Value each[4] = {sums[r].x, sums[r].y, sums[r].z, sums[r].w};
    for (int lane = 0; lane < min(lanes, 4) && top + r < rows; lane++)
      finish_one(each[lane], start.z + (top + r) * c_row + (column + lane) * c_column);
  }
}
