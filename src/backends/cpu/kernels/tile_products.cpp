// Fast precision for many tokens, on AMX. Weights and inputs become BF16, so that scales need no work for
// each token and sums stay in the tile registers. Integer products would have to leave them for every span.
//
// A step takes 32 columns. Registers 0 to 3 hold the sums of two groups of up to 16 tokens with the panel's
// two vectors of rows, 4 and 5 the groups' inputs, and 6 and 7 the weights. While the tile unit multiplies
// one step, the vector units prepare the next.
#include "backends/cpu/kernels/panel.h"
#include "backends/cpu/kernels/stored.h"

namespace gatefuse::cpu::GATEFUSE_SET {
namespace {

constexpr int steps = CodeTile::values / step_values;
constexpr int most_groups = most_batch_slots / most_tile_rows;
constexpr int64_t line = sizeof(Words);
constexpr int64_t sums_stride = line * panel_vectors;

// AMX takes subnormal numbers as zero, so formats that have such weights are scaled up on the way.
GATEFUSE_INLINE float boost(const CodeTile& tile) { return tile.wide_range ? 256.0F : 1.0F; }

// A code that is put into byte `place` of a power of two adds itself to it, which saves a conversion. Weights
// are then cut to BF16 and not rounded, which saves as much. Raising them first by the mean of what is cut
// off takes the bias out, and leaves alone those that BF16 holds exactly.
template <int place>
GATEFUSE_INLINE void expand(const CodeTile& tile, int step, Words (*pairs)[most_tile_rows]) {
  constexpr float base = place == 2 ? 0x1p7F : 0x1p15F;
  const float factor = 1.0028F * boost(tile);
  const auto bases = reinterpret_cast<Words>(broadcast(base));
#pragma GCC unroll 4
  for (int part = 0; part < 2 * panel_vectors; ++part) {
    const int vector = part % panel_vectors;
    const CodeTile::Group group = tile.group(2 * step + part / panel_vectors, vector);
    const Floats scale = group.scale * factor;
    const Floats offset = multiply_add(scale, broadcast(-base), group.offset * factor);
    const auto weights = [&](int column) GATEFUSE_LAMBDA {
      const Words codes = move_bytes(bases, place, group.codes[column / 4 * panel_vectors], column % 4, 1);
      return reinterpret_cast<Words>(multiply_add(reinterpret_cast<Floats>(codes), scale, offset));
    };
#pragma GCC unroll 8
    for (int pair = 0; pair < 8; ++pair)
      pairs[vector][part / panel_vectors * 8 + pair] =
          move_bytes(weights(2 * pair + 1), 0, weights(2 * pair), 2, 2);
  }
}

// Tokens go in groups of one size, of which the last may overlap the one before.
class TileMatmul {
 public:
  TileMatmul(const std::byte* const* inputs, int tokens)
      : inputs_(inputs),
        tokens_(tokens),
        groups_(divide_up(tokens, most_tile_rows)),
        rows_(divide_up(tokens, groups_)),
        stride_(tokens > 1 ? inputs[1] - inputs[0] : 0) {
    for (int token = 2; token < tokens; ++token)
      evenly_spaced_ &= inputs[token] - inputs[token - 1] == stride_;
  }

  void run(const Panel& panel, Floats* sums) {
    TileShapes shapes;
    for (int tile = 0; tile < 8; ++tile) {
      shapes.row_bytes[tile] = line;
      shapes.rows[tile] = static_cast<uint8_t>(tile < 6 ? rows_ : most_tile_rows);
    }
    configure_tiles(shapes);
    const bool one_pass = groups_ <= 2;
    if (!one_pass) memset(sums_, 0, groups_ * sizeof(sums_[0]));
    float factor = 1;
    for_stretches<CodeTile>(panel, first_pass_cost + (one_pass ? 0 : second_pass_cost), [&](auto& stretch) {
      factor = 1 / boost(stretch.tile);
      for (int group = 0; group < groups_; group += 2) {
        if (!one_pass) load_sums(group);
        pass(stretch, group);
        if (!one_pass) store_sums(group);
      }
    });
    if (one_pass) store_sums(0);
    release_tiles();
    for (int group = 0; group < groups_; ++group) {
      for (int i = 0; i < rows_ * panel_vectors; ++i)
        sums[first_token(group) * panel_vectors + i] = sums_[group][i] * factor;
    }
  }

 private:
  static constexpr int first_pass_cost = 12;
  static constexpr int second_pass_cost = 8;

  GATEFUSE_INLINE int first_token(int group) const { return lesser(group * rows_, tokens_ - rows_); }

  GATEFUSE_INLINE void load_sums(int group) {
    load_tile<0>(sums_[group], sums_stride);
    load_tile<1>(sums_[group] + 1, sums_stride);
    if (group + 1 == groups_) return;
    load_tile<2>(sums_[group + 1], sums_stride);
    load_tile<3>(sums_[group + 1] + 1, sums_stride);
  }

  GATEFUSE_INLINE void store_sums(int group) {
    store_tile<0>(sums_[group], sums_stride);
    store_tile<1>(sums_[group] + 1, sums_stride);
    if (group + 1 == groups_) return;
    store_tile<2>(sums_[group + 1], sums_stride);
    store_tile<3>(sums_[group + 1] + 1, sums_stride);
  }

  // This group and the next, over a stretch.
  __attribute__((noinline)) void pass(Stretch<CodeTile>& stretch, int group) {
    const int count = stretch.count / step_values;
    const int64_t start = stretch.first / step_values * line;
    const int sides = lesser(groups_ - group, 2);
    // Only a second pass needs the weights of more than two steps.
    const int kept = groups_ <= 2 ? 1 : steps - 1;
    for (int step = 0; step <= count; ++step) {
      if (step < count) {
        stretch.pacer.advance(step_values * (group == 0 ? first_pass_cost : second_pass_cost));
        for (int side = 0; side < sides && !evenly_spaced_; ++side)
          gather(group + side, start + step * line, gathered_[step % 2][side]);
        if (group == 0 && stretch.tile.wide_codes) expand<1>(stretch.tile, step, weights_[step & kept]);
        if (group == 0 && !stretch.tile.wide_codes) expand<2>(stretch.tile, step, weights_[step & kept]);
      }
      if (step == 0) continue;
      const int ready = step - 1;
      const int64_t stride = evenly_spaced_ ? stride_ : line;
      const auto inputs = [&](int side) -> const void* {
        if (evenly_spaced_) return inputs_[first_token(group + side)] + start + ready * line;
        return gathered_[ready % 2][side];
      };
      load_tile<4>(inputs(0), stride);
      load_tile<6>(weights_[ready & kept][0], line);
      multiply_tiles<0, 4, 6>();
      load_tile<7>(weights_[ready & kept][1], line);
      multiply_tiles<1, 4, 7>();
      if (sides == 1) continue;
      load_tile<5>(inputs(1), stride);
      multiply_tiles<2, 5, 6>();
      multiply_tiles<3, 5, 7>();
    }
  }

  GATEFUSE_INLINE void gather(int group, int64_t offset, Words* __restrict lines) const {
    const std::byte* const* inputs = inputs_ + first_token(group);
#pragma GCC unroll 4
    for (int row = 0; row < rows_; ++row) lines[row] = load<Words>(inputs[row] + offset);
  }

  Words weights_[steps][panel_vectors][most_tile_rows];
  Words gathered_[2][2][most_tile_rows];
  Floats sums_[most_groups][most_tile_rows * panel_vectors];
  const std::byte* const* inputs_;
  int tokens_;
  int groups_;
  int rows_;
  int64_t stride_;
  bool evenly_spaced_ = true;
};

void multiply(const Panel& panel, const std::byte* const* inputs, int tokens, float* sums) {
  TileMatmul(inputs, tokens).run(panel, reinterpret_cast<Floats*>(sums));
}

void encode(const float* values, int count, std::byte* blocks) {
  for (int i = 0; i < count; i += lanes) Stored<Type::bf16>::write(load<Floats>(values + i), blocks, i);
}

constexpr Encoding encoding{step_values, line, encode};
constexpr Matmul matmul{"bf16 tiles", &encoding, multiply};

const Matmul* find_matmul(Type /*type*/) { return &matmul; }

int64_t multiply_in_registers(int rounds) {
  TileShapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.row_bytes[tile] = line;
    shapes.rows[tile] = most_tile_rows;
  }
  configure_tiles(shapes);
  // A round of vector steps is as long as a few tile products.
  for (int round = 0; round < rounds / 8; ++round) {
    multiply_tiles<0, 4, 6>();
    multiply_tiles<1, 4, 7>();
    multiply_tiles<2, 5, 6>();
    multiply_tiles<3, 5, 7>();
  }
  release_tiles();
  return int64_t{rounds / 8} * 4 * 2 * most_tile_rows * lanes * step_values;
}

}  // namespace

extern const MatmulUnit bulk_unit{find_matmul, multiply_in_registers};

}  // namespace gatefuse::cpu::GATEFUSE_SET
