// The vector operations of AArch64's NEON with dot products. simd/portable.h says what each one does.
#pragma once

#include <arm_neon.h>

#include "formats/decoder.h"

namespace gatefuse::cpu::neon {

inline constexpr const char* set_name = "neon";
inline constexpr int lanes = 4;
inline constexpr int registers = 32;

using Floats = float __attribute__((vector_size(16)));
using Integers = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

template <class Vector>
GATEFUSE_INLINE void pin(Vector& value) {
  asm("" : "+w"(value));
}

GATEFUSE_INLINE void load_transposed(const uint8_t* const* rows, int64_t offset, Words* words) {
  uint32x4_t loaded[lanes];
#pragma GCC unroll 4
  for (int lane = 0; lane < lanes; ++lane) loaded[lane] = vreinterpretq_u32_u8(vld1q_u8(rows[lane] + offset));
  const uint32x4x2_t even = vzipq_u32(loaded[0], loaded[2]);
  const uint32x4x2_t odd = vzipq_u32(loaded[1], loaded[3]);
  words[0] = vzip1q_u32(even.val[0], odd.val[0]);
  words[1] = vzip2q_u32(even.val[0], odd.val[0]);
  words[2] = vzip1q_u32(even.val[1], odd.val[1]);
  words[3] = vzip2q_u32(even.val[1], odd.val[1]);
}

GATEFUSE_INLINE Words look_up_bytes(Words codes, formats::CodeTable table) {
  const uint8x16_t entries = vcombine_u8(vcreate_u8(table.low), vcreate_u8(table.high));
  return vreinterpretq_u32_u8(vqtbl1q_u8(entries, vreinterpretq_u8_u32(codes)));
}

GATEFUSE_INLINE Words gather(const uint32_t* table, Words indices) {
  return Words{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

GATEFUSE_INLINE Words byte_four_times(Words words, int index) {
  return ((words >> (8 * index)) & 0xFFU) * 0x01010101U;
}

GATEFUSE_INLINE Words byte_of(Words words, int index) {
  const Words selector = Words{0, 4, 8, 12} + (0x80808000U + static_cast<uint32_t>(index));
  return vreinterpretq_u32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(words), vreinterpretq_u8_u32(selector)));
}

// The instruction takes signed bytes on both sides.
inline constexpr int code_bias = 128;
GATEFUSE_INLINE Words add_products(Words sums, Words codes, Words inputs) {
  return vreinterpretq_u32_s32(vdotq_s32(
      vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(codes ^ 0x80808080U), vreinterpretq_s8_u32(inputs)));
}

GATEFUSE_INLINE Floats multiply_add(Floats first, Floats second, Floats addend) {
  return vfmaq_f32(addend, first, second);
}

GATEFUSE_INLINE void store_low_bytes(const Words* words, uint8_t* bytes) {
  const auto shorts = [=](int i) { return vmovn_high_u32(vmovn_u32(words[i]), words[i + 1]); };
  vst1q_u8(bytes, vmovn_high_u16(vmovn_u16(shorts(0)), shorts(2)));
  vst1q_u8(bytes + 16, vmovn_high_u16(vmovn_u16(shorts(4)), shorts(6)));
}

GATEFUSE_INLINE Floats widen_low_halves(Words words) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(words)));
}

GATEFUSE_INLINE Floats swap_neighbours(Floats values) { return vrev64q_f32(values); }

GATEFUSE_INLINE Words load_high_shorts(const uint16_t* shorts) { return vshll_n_u16(vld1_u16(shorts), 16); }

GATEFUSE_INLINE void store_high_shorts(Words words, uint16_t* shorts) {
  vst1_u16(shorts, vshrn_n_u32(words, 16));
}

GATEFUSE_INLINE Floats load_halves(const uint16_t* halves) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)));
}

GATEFUSE_INLINE void store_halves(Floats values, uint16_t* halves) {
  vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

GATEFUSE_INLINE Floats broadcast_half(uint16_t half) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(half)));
}

GATEFUSE_INLINE Floats load_signed_bytes(const int8_t* bytes) {
  uint32_t four = 0;
  memcpy(&four, bytes, sizeof(four));
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(four))))));
}

}  // namespace gatefuse::cpu::neon
