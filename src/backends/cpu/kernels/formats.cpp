// What a kernel set has for each format.
#include "backends/cpu/kernels/decode_codes.h"
#include "backends/cpu/kernels/unpack.h"
#include "formats/list.h"

namespace gatefuse::cpu::GATEFUSE_SET {

extern const Matmul exact_on_codes;
extern const Matmul exact_on_floats;

namespace {

template <class Format>
consteval FormatKernels kernels_of() {
  if constexpr (Format::quantized) {
    return {decode_codes<Format>,
            {Format::block_values, Format::block_bytes, unpack_codes<Format>},
            &exact_on_codes};
  } else {
    return {decode<Format>, {1, Format::block_bytes, unpack_floats<Format>}, &exact_on_floats};
  }
}

template <class Format>
constexpr FormatKernels kernels = kernels_of<Format>();

}  // namespace

const FormatKernels* find_format(Type type) {
#define GATEFUSE_MATCH_KERNELS(Format) \
  if (type == formats::Format::type) return &kernels<formats::Format>;
  GATEFUSE_FOR_EACH_FORMAT(GATEFUSE_MATCH_KERNELS)
  return nullptr;
}

}  // namespace gatefuse::cpu::GATEFUSE_SET
