#include "flushing.h"

#include <set>
#include <utility>

namespace gatefuse::vulkan {
namespace {

enum Op : uint32_t {
  op_extended = 12,
  op_execution_mode = 16,
  op_type_integer = 21,
  op_type_float = 22,
  op_type_vector = 23,
  op_constant = 43,
  op_function = 54,
  op_bitcast = 124,
  op_add = 128,
  op_subtract = 130,
  op_shift_right = 194,
  op_or = 197,
  op_and = 199,
};
constexpr uint32_t pack_half = 58;  // of GLSL.std.450
constexpr uint32_t unpack_half = 62;
constexpr uint32_t denorm_preserve = 4459;
constexpr size_t header_words = 5;
constexpr size_t id_bound = 3;  // its place in the header

class Rewriter {
 public:
  explicit Rewriter(std::span<const uint32_t> header) : code(header.begin(), header.end()) {}

  void add(std::vector<uint32_t> words) {
    const uint32_t op = words[0] & 0xFFFF;
    note_types(op, words);
    if (op == op_function && exponents_ == 0) {
      exponents_ = emit(op_constant, {0x7C007C00});
      signs_ = emit(op_constant, {0x80008000});
      fifteen_ = emit(op_constant, {15});
    }
    if (op == op_extended && words[4] == unpack_half) words[5] = flushed(words[5]);
    const bool packs = (op == op_extended && words[4] == pack_half) ||
                       (op == op_bitcast && words[1] == word_type_ && half_pairs_.contains(words[3]));
    const uint32_t result = packs ? std::exchange(words[2], code[id_bound]++) : 0;
    code.insert(code.end(), words.begin(), words.end());
    if (packs) flushed(words[2], result);
  }

  std::vector<uint32_t> code;

 private:
  void note_types(uint32_t op, const std::vector<uint32_t>& words) {
    if (op == op_type_integer && words[2] == 32 && words[3] == 0) word_type_ = words[1];
    if (op == op_type_float && words[2] == 16) half_type_ = words[1];
    if (op == op_type_vector && words[2] == half_type_ && words[3] == 2) {
      pair_type_ = words[1];
    } else if (exponents_ != 0 && words.size() > 2 && words[1] == pair_type_) {
      half_pairs_.insert(words[2]);
    }
  }

  // An instruction whose result is a word.
  uint32_t emit(Op op, std::initializer_list<uint32_t> operands, uint32_t result = 0) {
    if (result == 0) result = code[id_bound]++;
    code.insert(code.end(), {static_cast<uint32_t>(operands.size() + 3) << 16 | op, word_type_, result});
    code.insert(code.end(), operands);
    return result;
  }

  // Any exponent but 0 carries into the sign's place, from where it is spread over the other bits.
  uint32_t flushed(uint32_t word, uint32_t result = 0) {
    const uint32_t normal =
        emit(op_and, {emit(op_add, {emit(op_and, {word, exponents_}), exponents_}), signs_});
    const uint32_t kept = emit(op_subtract, {normal, emit(op_shift_right, {normal, fifteen_})});
    return emit(op_and, {word, emit(op_or, {kept, signs_})}, result);
  }

  uint32_t word_type_ = 0;
  uint32_t half_type_ = 0;
  uint32_t pair_type_ = 0;
  std::set<uint32_t> half_pairs_;
  uint32_t exponents_ = 0;
  uint32_t signs_ = 0;
  uint32_t fifteen_ = 0;
};

}  // namespace

std::vector<uint32_t> flushing_subnormals(std::span<const uint32_t> code) {
  Rewriter rewriter(code.first(header_words));
  for (size_t at = header_words; at < code.size(); at += code[at] >> 16) {
    const std::span<const uint32_t> words = code.subspan(at, code[at] >> 16);
    if ((words[0] & 0xFFFF) == op_execution_mode && words[2] == denorm_preserve && words[3] == 16)
      return {code.begin(), code.end()};
    rewriter.add({words.begin(), words.end()});
  }
  return std::move(rewriter.code);
}

}  // namespace gatefuse::vulkan
