#include "backends/cpu/inputs.h"

namespace gatefuse::cpu {
namespace {

constexpr int64_t fewest_bulk_slots = 12;

// An odd number of cache lines spreads a batch's rows over the cache's sets.
int64_t row_stride(const Encoding& encoding, int64_t columns) {
  const int64_t bytes = divide_up(columns, encoding.block_values) * encoding.block_bytes;
  return (divide_up(bytes, vector_alignment) | 1) * vector_alignment;
}

// A faster matmul than the usual one, or null. Shapes choose it, and not the routing, through which one token
// would change another's bits.
const Matmul* for_shape(const KernelSet& kernels, const Schedule& schedule, const Tensor& weight) {
  if (kernels.bulk != nullptr && schedule.mean_expert_slots() >= fewest_bulk_slots)
    return kernels.bulk->matmul(weight.type);
  if (kernels.one_token == nullptr || schedule.tokens() != 1) return nullptr;
  return kernels.one_token(weight.type, weight.columns());
}

}  // namespace

Bank Inputs::feed(Context& context, const Schedule& schedule, const Projection& projection,
                  Arithmetic arithmetic) {
  const auto& [weight, bias, scale] = projection;
  const KernelSet& kernels = context.kernels;
  const FormatKernels& format = *kernels.format(weight.type);
  const bool fast = arithmetic.precision == Precision::fast && is_quantized(weight.type);
  const Matmul* usual = fast ? kernels.fast->matmul(weight.type) : format.exact;
  const Matmul* special =
      fast && !arithmetic.batch_invariant ? for_shape(kernels, schedule, weight) : nullptr;
  const Matmul* kernel = special != nullptr ? special : usual;

  // Readers share rows only if they also would with fewer tokens, which this workspace must serve too.
  size_t form = 0;
  while (form < form_count_ &&
         (forms_[form].encoding != kernel->encoding || forms_[form].usual_encoding != usual->encoding)) {
    ++form;
  }
  if (form == form_count_) {
    const int64_t stride = row_stride(*kernel->encoding, columns_);
    forms_.at(form_count_++) = {usual->encoding, kernel->encoding,
                                context.arena.take<std::byte>(rows_ * stride), stride,
                                kind_ == Rows::by_slot};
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
