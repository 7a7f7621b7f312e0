// The Walsh-Hadamard transform. A block waits on the stack between the butterflies within each vector and
// those between vectors.
#include <utility>

#include "backends/cpu/kernels/stored.h"
#include "ops/hadamard.h"

namespace gatefuse::cpu::GATEFUSE_SET {
namespace {

static_assert(lanes <= smallest_hadamard_block);

// From the butterflies of lanes that lie `distance` apart on.
template <int distance, int... lane>
GATEFUSE_INLINE Floats transform_lanes(Floats values, std::integer_sequence<int, lane...> all) {
  if constexpr (distance == lanes) {
    return values;
  } else {
#ifdef __clang__
    const Floats partners = __builtin_shufflevector(values, values, (lane ^ distance)...);
#else
    const Floats partners = __builtin_shuffle(values, Integers{(lane ^ distance)...});
#endif
    const Floats signs{((lane & distance) != 0 ? -1.0F : 1.0F)...};
    return transform_lanes<2 * distance>(multiply_add(values, signs, partners), all);
  }
}

// Several levels of butterflies in one pass, between `radix` vectors that lie `step` apart.
template <int radix>
void transform_vectors(Floats* block, int count, int step) {
  for (Floats* group = block; group != block + count; group += radix * step) {
    for (Floats* first = group; first != group + step; ++first) {
      Floats held[radix];
#pragma GCC unroll 8
      for (int i = 0; i < radix; ++i) held[i] = first[i * step];
#pragma GCC unroll 3
      for (int distance = 1; distance < radix; distance *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < radix; ++i) {
          if ((i & distance) != 0) continue;
          const Floats difference = held[i] - held[i + distance];
          held[i] += held[i + distance];
          held[i + distance] = difference;
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < radix; ++i) first[i * step] = held[i];
    }
  }
}

void transform_vectors(Floats* block, int count) {
  int step = 1;
  for (; 8 * step <= count; step *= 8) transform_vectors<8>(block, count, step);
  if (4 * step == count) transform_vectors<4>(block, count, step);
  if (2 * step == count) transform_vectors<2>(block, count, step);
}

void read_block(const HadamardRows& rows, int64_t first, Floats* block) {
  for (const int64_t end = first + rows.block_size; first < end;) {
    const int64_t piece = first / rows.piece_size;
    const int64_t begin = first % rows.piece_size;
    const int64_t count = lesser(rows.piece_size - begin, end - first);
    const std::byte* data =
        rows.x.data + (piece / rows.inner * rows.outer_stride + piece % rows.inner * rows.inner_stride);
    with_stored(rows.x.type, [&](auto stored) GATEFUSE_LAMBDA {
      for (int64_t i = 0; i < count; i += lanes) *block++ = stored.read(data, begin + i);
    });
    first += count;
  }
}

void apply_signs(Row signs, int64_t first, Floats* block, int count) {
  if (signs.data == nullptr) return;
  with_stored(signs.type, [&](auto stored) GATEFUSE_LAMBDA {
    for (int i = 0; i < count; ++i) block[i] *= stored.read(signs.data, first + i * lanes);
  });
}

}  // namespace

void hadamard(const HadamardRows& arguments) {
  const HadamardRows rows = arguments;  // no store can change a copy
  Floats block[largest_hadamard_block / lanes];
  const int count = rows.block_size / lanes;
  for (int64_t first = 0; first < rows.columns; first += rows.block_size) {
    read_block(rows, first, block);
    if (!rows.inverse) apply_signs(rows.signs, first, block, count);
    for (int i = 0; i < count; ++i)
      block[i] = transform_lanes<1>(block[i] * rows.scale, std::make_integer_sequence<int, lanes>{});
    transform_vectors(block, count);
    if (rows.inverse) apply_signs(rows.signs, first, block, count);
    with_stored(rows.out.type, [&](auto stored) GATEFUSE_LAMBDA {
      for (int i = 0; i < count; ++i) stored.write(block[i], rows.out.data, first + i * lanes);
    });
  }
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
