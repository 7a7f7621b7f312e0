#include "backends/cpu/inputs.h"

namespace gatefuse::cpu {

Bank Inputs::feed(Context& context, const Tensor& weight, const Tensor& bias, Precision precision) {
  const FormatKernels& format = *context.kernels.format(weight.type);
  const Matmul& kernel = precision == Precision::fast ? format.fast : format.exact;
  size_t form = 0;
  while (form < form_count_ && forms_[form].encoding != kernel.encoding) ++form;
  if (form == form_count_) {
    const Encoding& encoding = *kernel.encoding;
    const int64_t bytes = divide_up(columns_, encoding.block_values) * encoding.block_bytes;
    // An odd number of cache lines spreads a batch's rows over the cache's sets.
    const int64_t stride = (divide_up(bytes, vector_alignment) | 1) * vector_alignment;
    forms_.at(form_count_++) = {&encoding, context.arena.take<std::byte>(rows_ * stride), stride,
                                kind_ == Rows::by_slot};
  }
  if (weight.rank == 3) return {weight, bias, &kernel, forms_[form]};
  return {weight.repeat(0, 1), bias ? bias.repeat(0, 1) : bias, &kernel, forms_[form]};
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
