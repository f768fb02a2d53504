// What the wgmma kernels share of a patch. patch.py has its geometry.
struct Position {
  unsigned image, line, column;

  DEVICE Position(unsigned index) : image(index / (PITCH_X * PITCH_Y)), line(index / PITCH_X % PITCH_Y), column(index % PITCH_X) {}
};

// wgmma's descriptor of a matrix with rows of ROW bytes. `fields` holds an offset from `start`.
// Rows of 16 bytes have no swizzle, and the distance to their second 16 bytes is a field too.
template <int ROW>
DEVICE unsigned long long descriptor(const u8* start, unsigned fields) {
  constexpr unsigned long long swizzle = ROW == 128 ? 1 : ROW == 64 ? 2 : ROW == 32 ? 3 : 0, to_next_eight_rows = 8 * ROW / 16;
  return swizzle << 62 | to_next_eight_rows << 32 | ((shared_address(start) & 0x3ffff) / 16 + fields);  // higher bits tell a cluster's blocks apart
}
