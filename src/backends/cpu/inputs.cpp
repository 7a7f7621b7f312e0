#include "backends/cpu/inputs.h"

namespace gatefuse::cpu {
namespace {

constexpr int64_t most_few_tokens = 3;
// Where there are more experts than slots. With more tokens than this, skewed routing crowds some experts.
constexpr int64_t most_scattered_tokens = 16;
constexpr int64_t fewest_bulk_slots = 12;

// An odd number of cache lines spreads a batch's rows over the cache's sets.
int64_t row_stride(const Encoding& encoding, int64_t columns) {
  const int64_t bytes = divide_up(columns, encoding.block_values) * encoding.block_bytes;
  return (divide_up(bytes, vector_alignment) | 1) * vector_alignment;
}

// What a weight is multiplied by, from the fewest tokens an expert to the most.
struct Matmuls {
  const Matmul* few;
  const Matmul* usual;
  const Matmul* bulk;

  // Shapes choose, and not the routing, through which one token would change another's bits.
  const Matmul* choose(const Schedule& schedule) const {
    if (schedule.mean_expert_slots() >= fewest_bulk_slots) return bulk;
    const int64_t most_tokens = schedule.mean_expert_slots() == 0 ? most_scattered_tokens : most_few_tokens;
    return schedule.tokens() <= most_tokens ? few : usual;
  }

  ReaderKind kind(const Schedule& schedule) const {
    const bool varies = few->encoding != usual->encoding || bulk->encoding != usual->encoding;
    return {{few->encoding, usual->encoding, bulk->encoding}, varies ? &schedule : nullptr};
  }
};

Matmuls matmuls_of(const KernelSet& kernels, const Tensor& weight, Arithmetic arithmetic) {
  const bool fast = arithmetic.precision == Precision::fast && is_quantized(weight.type);
  const Matmul* usual = fast ? kernels.fast->matmul(weight.type) : kernels.format(weight.type)->exact;
  if (!fast || arithmetic.batch_invariant) return {usual, usual, usual};
  const Matmul* few =
      kernels.few_tokens != nullptr ? kernels.few_tokens(weight.type, weight.columns()) : nullptr;
  const Matmul* bulk = kernels.bulk != nullptr ? kernels.bulk->matmul(weight.type) : nullptr;
  return {few != nullptr ? few : usual, usual, bulk != nullptr ? bulk : usual};
}

}  // namespace

Bank Inputs::feed(Context& context, const Schedule& schedule, const Projection& projection,
                  Arithmetic arithmetic) {
  const auto& [weight, bias, scale] = projection;
  const FormatKernels& format = *context.kernels.format(weight.type);
  const Matmuls matmuls = matmuls_of(context.kernels, weight, arithmetic);
  const Matmul* kernel = matmuls.choose(schedule);

  const ReaderKind readers = matmuls.kind(schedule);
  size_t form = 0;
  while (form < form_count_ && forms_[form].readers != readers) ++form;
  if (form == form_count_) {
    // With room for the encodings of fewer tokens.
    const int64_t stride =
        std::max({row_stride(*matmuls.few->encoding, columns_),
                  row_stride(*matmuls.usual->encoding, columns_), row_stride(*kernel->encoding, columns_)});
    forms_.at(form_count_++) = {readers, kernel->encoding, context.arena.take<std::byte>(rows_ * stride),
                                stride, kind_ == Rows::by_slot};
  }
  const auto* scales = scale ? static_cast<const float*>(scale.data) : nullptr;
  if (weight.rank == 3) return {weight, bias, scales, &format.unpacker, kernel, forms_[form]};
  return {weight.repeat(0, 1), bias ? bias.repeat(0, 1) : bias, scales, &format.unpacker, kernel,
          forms_[form]};
}

void Inputs::encode_piece(int64_t row, int64_t first, int count, const float* values) const {
  for (const EncodedRows& form : std::span(forms_.data(), form_count_)) {
    const Encoding& encoding = *form.encoding;
    encoding.encode(values, count,
                    form.data + row * form.stride + first / encoding.block_values * encoding.block_bytes);
  }
}

void Inputs::encode_row(const Context& context, int64_t row, const Tensor& x, const std::byte* source) const {
  for_pieces(columns_, [&](int64_t first, int count) {
    float buffer[piece_values];
    encode_piece(row, first, count, context.view(x, source, first, count, buffer));
  });
}

void Inputs::encode(const Context& context, const Tensor& x, const Schedule& schedule) const {
  if (kind_ == Rows::by_token) {
    context.for_rows(rows_, columns_, [&](int64_t token) { encode_row(context, token, x, x.at(token)); });
  } else {
    context.for_rows(schedule.filled_slots(), columns_, [&](int64_t position) {
      encode_row(context, position, x, x.row(schedule.slot(position)));
    });
  }
}

}  // namespace gatefuse::cpu
