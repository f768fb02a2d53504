// Shows whether the driver builds an instruction for byte products, and what that computes.

kernel void run(global const uint2* pairs, global int* y) {
  const int i = get_global_id(0);
  y[i] = byte_dot(1, pairs[i].x, pairs[i].y);
}
