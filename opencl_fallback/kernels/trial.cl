// The smallest kernel. Building it shows whether the driver's compiler works.

kernel void run(OUTPUT(y)) { store_i32(AT(y), 0, 1); }
