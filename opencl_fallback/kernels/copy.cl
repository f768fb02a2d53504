// Moves bytes: slices, transposes, broadcasts, padding and selections. A thread writes `unit` of them.
// `table` starts with 16 bytes of the padding's value. The axes follow, innermost first, and then the lists of places.

typedef struct {
  int size;
  int stride;
  int before;  // padding
  int extent;  // in the input
  int places;  // where its list is in the table, or 0 if it has none
} Axis;

kernel void run(INPUT(x), OUTPUT(y), INPUT(table), int rank, int units, int unit, int start, int sample_step) {
  const int output = get_global_id(0);
  if (output >= units) return;
  global const Axis* axes = (global const Axis*)(AT(table) + 16);
  int sample = output, at = start;
  bool is_inside = true;
  for (int axis = 0; axis < rank; axis++) {
    int index = next_digit(&sample, axes[axis].size);
    index = axes[axis].places ? load_i32(AT(table), axes[axis].places + index) : index - axes[axis].before;
    is_inside = is_inside && within(index, axes[axis].extent);
    at += index * axes[axis].stride;
  }
  move(AT(y) + output * unit, is_inside ? AT(x) + (sample * sample_step + at) : AT(table), unit);
}
