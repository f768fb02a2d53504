// Moves runs of bytes between memory and registers, where they lie four to a word.
typedef unsigned char u8;

template <int BYTES> struct Piece;
template <> struct Piece<1> { typedef u8 type; };
template <> struct Piece<2> { typedef unsigned short type; };
template <> struct Piece<4> { typedef unsigned type; };
template <> struct Piece<8> { typedef uint2 type; };
template <> struct Piece<16> { typedef uint4 type; };

// Loads piece number `index` of a run, or repeats `fill` if it is not `present`. Pieces must be loaded in order.
template <int BYTES>
DEVICE void load_piece(unsigned* words, int index, const u8* from, bool present, unsigned fill) {
  typedef typename Piece<BYTES>::type Type;
  unsigned* word = words + index * BYTES / 4;
  if constexpr (BYTES == 16) {
    uint4 piece = present ? *(const Type*)from : make_uint4(fill, fill, fill, fill);
    word[0] = piece.x, word[1] = piece.y, word[2] = piece.z, word[3] = piece.w;
  } else if constexpr (BYTES == 8) {
    uint2 piece = present ? *(const Type*)from : make_uint2(fill, fill);
    word[0] = piece.x, word[1] = piece.y;
  } else {
    unsigned piece = present ? *(const Type*)from : (Type)fill;
    *word = index * BYTES % 4 ? *word | piece << index * BYTES % 4 * 8 : piece;
  }
}

template <int BYTES>
DEVICE void store_piece(const unsigned* words, int index, u8* to) {
  typedef typename Piece<BYTES>::type Type;
  const unsigned* word = words + index * BYTES / 4;
  if constexpr (BYTES == 16) *(Type*)to = make_uint4(word[0], word[1], word[2], word[3]);
  else if constexpr (BYTES == 8) *(Type*)to = make_uint2(word[0], word[1]);
  else *(Type*)to = (Type)(*word >> index * BYTES % 4 * 8);
}

DEVICE unsigned repeat_byte(int value) { return (value & 255) * 0x01010101u; }

// Eight 4-bit weights as signed bytes, from weights.py's `in_nibbles`.
DEVICE uint2 from_nibbles(unsigned both) {
  auto low = [](unsigned word) { return (word & 0x0f0f0f0f) + (word & 0x08080808) * 0x1e; };
  return make_uint2(low(both), low(both >> 4));
}

// Four taps of four channels of a depthwise layer.
template <int BITS>
DEVICE uint4 load_filters(const uint4* weights, int index) {
  if (BITS == 8) return weights[index];
  uint2 packed = ((const uint2*)weights)[index], first = from_nibbles(packed.x), second = from_nibbles(packed.y);
  return make_uint4(first.x, first.y, second.x, second.y);
}

DEVICE void transpose(const unsigned (&pixels)[4], unsigned (&channels)[4]) {
  unsigned a = __byte_perm(pixels[0], pixels[1], 0x5140), b = __byte_perm(pixels[0], pixels[1], 0x7362);
  unsigned c = __byte_perm(pixels[2], pixels[3], 0x5140), d = __byte_perm(pixels[2], pixels[3], 0x7362);
  channels[0] = __byte_perm(a, c, 0x5410), channels[1] = __byte_perm(a, c, 0x7632);
  channels[2] = __byte_perm(b, d, 0x5410), channels[3] = __byte_perm(b, d, 0x7632);
}

// Where an offset into the result lies in y, which may hold other results beside it.
DEVICE unsigned slotted(unsigned offset) {
  return SLOT_RUN == SLOT_PITCH ? offset : offset / SLOT_RUN * SLOT_PITCH + offset % SLOT_RUN + SLOT_START;
}
