// Fast precision for a call of one token, on AVX-512: a vector holds 64 codes of one row, so that nothing is
// transposed and memory is read in order. It has dot_loop.h's inputs, but sums in another order.
#include "backends/cpu/kernels/dot_loop.h"
#include "backends/cpu/kernels/upcoming.h"
#include "formats/q4_k.h"
#include "formats/q6_k.h"

namespace gatefuse::cpu::GATEFUSE_SET {
namespace {

constexpr int block_vectors = 4;
constexpr int block_sections = 8;
constexpr Words lane_numbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// A block's inputs, in the order of its codes. `factors` and `offsets` have a lane for each of its 16 scales.
struct BlockInputs {
  Words codes[block_vectors];
  Floats factors;
  Floats offsets;  // what the block's zero or minimums add to the sum, before the scale
};

GATEFUSE_INLINE Floats pick(Floats values, Words places) {
  return _mm512_permutexvar_ps(native(places), values);
}

GATEFUSE_INLINE Words join(const void* low, const void* high) {
  return as_words(_mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(low)), load<__m256i>(high), 1));
}

// Both formats keep vectors 2n and 2n + 1 in the low and high nibbles of the same bytes.
GATEFUSE_INLINE Words nibbles(const uint8_t* bytes, int vector) {
  return (load<Words>(bytes + vector / 2 * sizeof(Words)) >> (vector % 2 * 4)) & 0x0F0F0F0FU;
}

template <class Format>
struct RowBlock;

// Its scales are those of the eight sections, and then their minimums.
template <>
struct RowBlock<formats::Q4_K> {
  using Section = DotLoopOf<formats::Q4_K>::Section;

  GATEFUSE_INLINE static int first_section(int vector) { return vector / 2 * 4 + vector % 2; }

  GATEFUSE_INLINE static BlockInputs arrange(const Section* sections) {
    BlockInputs inputs{};
    for (int vector = 0; vector < block_vectors; ++vector) {
      const Section* first = sections + first_section(vector);
      inputs.codes[vector] = join(first[0].codes, first[2].codes);
    }
#pragma GCC unroll 8
    for (int i = 0; i < block_sections; ++i) {
      inputs.factors[i] = sections[i].scale;
      inputs.offsets[block_sections + i] = -sections[i].scale * bit_cast<float>(sections[i].terms[0][0]);
    }
    return inputs;
  }

  GATEFUSE_INLINE static Words codes(const uint8_t* block, int vector) { return nibbles(block + 16, vector); }
  GATEFUSE_INLINE static Words scale_places(int vector) {
    return lane_numbers / 8 * 2 + static_cast<uint32_t>(first_section(vector));
  }

  GATEFUSE_INLINE static Floats scales(const uint8_t* block) {
    using Quad = uint32_t __attribute__((vector_size(16)));
    const auto head = load<Quad>(block);
    const Quad low = __builtin_shufflevector(head, head, 1, 3, 2, 3) >> Quad{0, 0, 0, 4};
    const Quad high = __builtin_shufflevector(head, head, 1, 1, 2, 2) >> 2;
    const Quad multipliers = (low & Quad{0x3F3F3F3F, 0x0F0F0F0F, 0x3F3F3F3F, 0x0F0F0F0F}) |
                             (high & Quad{0, 0x30303030, 0, 0x30303030});
    const Floats pair = _mm512_castps128_ps512(_mm_cvtph_ps(reinterpret_cast<__m128i>(head)));
    return to_floats(as_words(_mm512_cvtepu8_epi32(reinterpret_cast<__m128i>(multipliers)))) *
           pick(pair, lane_numbers / 8);
  }
};

// Its scales are those of the 16 spans.
template <>
struct RowBlock<formats::Q6_K> {
  using Section = DotLoopOf<formats::Q6_K>::Section;

  GATEFUSE_INLINE static BlockInputs arrange(const Section* sections) {
    BlockInputs inputs{};
    for (int64_t vector = 0; vector < block_vectors; ++vector)
      inputs.codes[vector] = join(sections[2 * vector].codes, sections[2 * vector + 1].codes);
    Words starts{};
#pragma GCC unroll 16
    for (int span = 0; span < lanes; ++span) {
      inputs.factors[span] = sections[span / 2].scale;
      starts[span] = sections[span / 2].terms[0][span % 2];
    }
    inputs.offsets = to_floats(starts) * inputs.factors;
    return inputs;
  }

  GATEFUSE_INLINE static Words codes(const uint8_t* block, int vector) {
    const __m512i pairs = _mm512_broadcast_i64x4(load<__m256i>(block + 128 + vector / 2 * sizeof(__m256i)));
    // Each 32 values take the next two bits of the same bytes, which are turned to bits 4 and 5.
    const Words turns = static_cast<uint32_t>(4 - vector % 2 * 4) - lane_numbers / 8 * 2;
    return nibbles(block, vector) | (as_words(_mm512_rolv_epi32(pairs, native(turns))) & 0x30303030U);
  }
  GATEFUSE_INLINE static Words scale_places(int vector) {
    return lane_numbers / 4 + static_cast<uint32_t>(4 * vector);
  }

  GATEFUSE_INLINE static Floats scales(const uint8_t* block) {
    return to_floats(as_words(_mm512_cvtepi8_epi32(load<__m128i>(block + 192)))) *
           _mm512_cvtph_ps(_mm256_set1_epi16(load<int16_t>(block + 208)));
  }
};

template <class Format>
GATEFUSE_INLINE float multiply_row(const uint8_t* block, const BlockInputs* inputs, int64_t count,
                                   uintptr_t ahead) {
  using Block = RowBlock<Format>;
  Floats totals[2] = {};
  for (int64_t i = 0; i < count; ++i, block += Format::block_bytes, ahead += Format::block_bytes) {
    Upcoming<1, Format::block_bytes>{ahead, 0}.template prefetch<Cache::second>();
    const Floats scales = Block::scales(block);
    const Floats factors = scales * inputs[i].factors;
    totals[0] = multiply_add(scales, inputs[i].offsets, totals[0]);
#pragma GCC unroll 4
    for (int vector = 0; vector < block_vectors; ++vector) {
      const Words products = add_products(Words{}, Block::codes(block, vector), inputs[i].codes[vector]);
      totals[vector % 2] =
          multiply_add(to_floats(products), pick(factors, Block::scale_places(vector)), totals[vector % 2]);
    }
  }
  return _mm512_reduce_add_ps(totals[0] + totals[1]);
}

GATEFUSE_INLINE uintptr_t address_of(Rows rows, int64_t row) {
  return reinterpret_cast<uintptr_t>(rows.data) + row * rows.stride;
}

template <class Format>
void multiply_token(const Panel& panel, const std::byte* input, float* sums) {
  using Block = RowBlock<Format>;
  constexpr int64_t stretch_blocks = 32;  // whose inputs stay in the first-level cache
  constexpr int64_t bytes_ahead = 4096;
  const auto* sections = reinterpret_cast<const typename Block::Section*>(input);
  const int64_t blocks = panel.columns / Format::block_values;
  memset(sums, 0, sizeof(float) * panel_rows);
  for (int64_t first = 0; first < blocks; first += stretch_blocks) {
    const int64_t count = lesser(stretch_blocks, blocks - first);
    BlockInputs inputs[stretch_blocks];
    for (int64_t i = 0; i < count; ++i) inputs[i] = Block::arrange(sections + (first + i) * block_sections);
    const Rows rows{panel.rows.data + first * Format::block_bytes, panel.rows.stride};
    const Rows upcoming =
        first + count < blocks ? Rows{rows.data + count * Format::block_bytes, rows.stride} : panel.upcoming;
    const auto rows_ahead =
        lesser<int64_t>(divide_up(bytes_ahead, count * Format::block_bytes), panel.row_count);
    for (int64_t row = 0; row < panel.row_count; ++row) {
      const int64_t later = row + rows_ahead;
      sums[row] += multiply_row<Format>(
          reinterpret_cast<const uint8_t*>(rows.data + row * rows.stride), inputs, count,
          later < panel.row_count ? address_of(rows, later) : address_of(upcoming, later - panel.row_count));
    }
  }
}

// One token may choose an expert twice.
template <class Format>
void multiply(const Panel& panel, const std::byte* const* inputs, int tokens, float* sums) {
  for (int64_t token = 0; token < tokens; ++token)
    multiply_token<Format>(panel, inputs[token], sums + token * panel_rows);
}

template <class Format>
constexpr Matmul matmul{"int8 rows", &DotLoopOf<Format>::template encoding<Format::zero>, multiply<Format>,
                        RowOrder::neighbours};

}  // namespace

const Matmul* find_one_token_matmul(Type type) {
  if (type == Type::q4_k) return &matmul<formats::Q4_K>;
  return type == Type::q6_k ? &matmul<formats::Q6_K> : nullptr;
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
