#include "backends/vulkan/activations.h"

namespace gatefuse::vulkan {
namespace {

constexpr int64_t step_runs = 8;  // the most that a tile kernel reads at a time

bool has_plain_runs(const Tensor& tensor) {
  return tensor.type == Type::f32 && alignment_of(tensor) == 16 && tensor.columns() % run_values == 0;
}

}  // namespace

Tensor Activations::take(Launcher& launcher, Type type, int64_t columns) const {
  return source_.rank == 3 ? launcher.arena.take(type, {source_.shape[0], source_.shape[1], columns})
                           : launcher.arena.take(type, {source_.shape[0], columns});
}

Activations::Operand Activations::in_form(Launcher& launcher, uint32_t form, bool floats_too) {
  if (forms_[form].rows) return forms_[form];
  const int64_t runs = round_up(divide_up<int64_t>(source_.columns(), run_values), step_runs);
  Tensor floats;
  if (form == form_floats || floats_too) {
    // Whether the copy is needed depends on an address, which a plan does not know.
    const Tensor room = take(launcher, Type::f32, runs * run_values);
    if (norm_weight_ || !has_plain_runs(source_)) floats = room;
    forms_[form_floats].rows = floats ? floats : source_;
    if (form == form_floats && !floats) return forms_[form];
  }
  Operand rounded;
  if (form != form_floats) {
    rounded = form != form_bytes
                  ? Operand{take(launcher, Type::f16, runs * run_values), take(launcher, Type::f32, 1)}
                  : Operand{take(launcher, Type::i32, runs * 12)};
    forms_[form] = rounded;
  }
  const auto rows_of = [&](const Tensor& copy) {
    return launcher.view(copy ? Tensor::dense(copy.data, copy.type, {copy.rows(), copy.columns()}) : copy);
  };
  const PrepareArguments arguments{.x = launcher.view(source_),
                                   .norm_weight = launcher.view(norm_weight_),
                                   .floats = rows_of(floats),
                                   .rounded = rows_of(rounded.rows),
                                   .factors = rows_of(rounded.factors),
                                   .inner = narrow(source_.rank == 3 ? source_.shape[1] : 1),
                                   .padded_runs = narrow(runs),
                                   .eps = eps_};
  const uint32_t threads = launcher.threads_for(runs * (runs > 32 && source_.rows() < 512 ? 4 : 2), 512);
  Kernel kernel = make_kernel("prepare", threads, {form});
  kernel.constants[plain_constant] = vulkan::is_plain({arguments.x, arguments.norm_weight}, {});
  if (launcher.launches.size() == launches_after_last_form_) launcher.alongside();
  launcher.launch(kernel, arguments, source_.rows(), 2 * value_work * arguments.x.columns);
  launches_after_last_form_ = launcher.launches.size();
  return forms_[form];
}

bool Activations::is_plain() const {
  return has_plain_runs(source_) && (!norm_weight_ || has_plain_runs(norm_weight_));
}

void Activations::describe(const Launcher& launcher, MatmulArguments& arguments) const {
  arguments.x = launcher.view(source_);
  arguments.norm_weight = launcher.view(norm_weight_);
  arguments.eps = eps_;
  arguments.plain_input = is_plain();
}

}  // namespace gatefuse::vulkan
