// A warp's matrix product on tensor cores, and the way of its results to memory.

// Where a lane's OWNED channels of one row of the result go. A piece is whole or absent; the tensor's last one may
// overhang into its padding.
template <int OWNED>
struct Place {
  bool exists;
  int base, offset;    // their sum is that of the row; the second is known at compile time
  int channel, count;  // the lane's first channel, and the row's length

  DEVICE bool has(int piece) const {
    return exists && ((!IS_RAGGED && OUT_CHANNELS % (4 * OWNED) == 0) || channel + piece * PIECE < count);
  }

  DEVICE void load(unsigned* words, const u8* from) const {
#pragma unroll
    for (int i = 0; i < OWNED / PIECE; i++) load_piece<PIECE>(words, i, from + (base + channel) + (offset + i * PIECE), has(i), 0);
  }

  DEVICE void store(const unsigned* words, u8* to) const {
    to = SLOT_RUN == SLOT_PITCH ? to + (base + channel) + offset : to + (slotted(base + offset) + channel);
#pragma unroll
    for (int i = 0; i < OWNED / PIECE; i++)
      if (has(i)) store_piece<PIECE>(words, i, to + i * PIECE);
  }
};

// A lane holds two rows and two channels of each tile. The weights are in the order of weights.py's `permuted`.
template <class Form, int TILES_DOWN, int TILES_ACROSS, bool IS_ONE_PRODUCT>
struct Sums {
  int tiles[TILES_DOWN][TILES_ACROSS][4] = {};
  int offsets[TILES_DOWN][4] = {};  // the weights' offset times each row's sum

  template <int WORDS>
  DEVICE void add(const unsigned (&runs)[2 * TILES_DOWN][WORDS], const uint4* weights, unsigned weight_offset) {
#pragma unroll
    for (int half = 0; half < WORDS / 2; half++)
#pragma unroll
      for (int m = 0; m < TILES_DOWN; m++) {
        const unsigned *top = runs[2 * m] + 2 * half, *bottom = runs[2 * m + 1] + 2 * half;
        if (Form::offsets_weights) multiply_tiles<Form::x_signed>(offsets[m], top, bottom, weight_offset, weight_offset);
#pragma unroll
        for (int j = 0; j < TILES_ACROSS; j++) {
          if (IS_ONE_PRODUCT)  // then starting from the offsets costs nothing
            for (int i = 0; i < 4; i++) tiles[m][j][i] = offsets[m][i];
          const uint4& w = weights[(half * TILES_ACROSS + j) / 2];
          multiply_tiles<Form::x_signed>(tiles[m][j], top, bottom, j % 2 ? w.z : w.x, j % 2 ? w.w : w.y);
        }
      }
  }

  DEVICE int at(int r, int channel, const Epilogue<Form, 2 * TILES_ACROSS>& epilogue) const {
    int sum = wrapping_add(tiles[r / 2][channel / 2][r % 2 * 2 + channel % 2], epilogue.bias(channel));
    return IS_ONE_PRODUCT ? sum : wrapping_add(sum, offsets[r / 2][r % 2 * 2]);
  }

  DEVICE void store(int r, const Epilogue<Form, 2 * TILES_ACROSS>& epilogue, const unsigned* residuals,
                    const Place<2 * TILES_ACROSS>& place, u8* y) const {
    unsigned bytes[TILES_ACROSS / 2];
#pragma unroll
    for (int c = 0; c < 2 * TILES_ACROSS; c += 4) {
      int four[4] = {at(r, c, epilogue), at(r, c + 1, epilogue), at(r, c + 2, epilogue), at(r, c + 3, epilogue)};
      bytes[c / 4] = epilogue.finish(four, c, 1, residuals[c / 4]);
    }
    place.store(bytes, y);
  }
};
