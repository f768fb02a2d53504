// Shows whether the driver builds an instruction for byte products, and what that computes.

kernel void run(global const uint2* pairs, global int2* y) {
  const int i = get_global_id(0);
  const int sum = byte_dot(1, pairs[i].x, pairs[i].y);
  y[i] = (int2)(sum, saturated_word((int4)(sum, -sum, 1, 2)));
}
