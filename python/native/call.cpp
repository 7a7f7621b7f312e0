#include "call.h"

#include <algorithm>

#include "base/file_watch.h"

namespace gatefuse::python {
namespace {

constexpr size_t usual_bindings = 8;
constexpr size_t largest_kept_workspace = size_t{64} << 20;

// Python calls packed weights w, and the experts of route are the columns of its logits.
template <class Work>
void with_python_names(const Operation& operation, const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    std::string message = error.what();
    const auto rename = [&](std::string_view own, std::string_view python) {
      const std::string start = join_text(operation_name(operation), ": ", own, ":");
      if (!message.starts_with(start)) return;
      message.replace(0, start.size(), join_text(operation_name(operation), ": ", python, ":"));
    };
    for (const nb::handle field : describe_fields(operation_name(operation))) {
      if (text_of(field[2]) == "weights") rename(text_of(field[1]), text_of(field[0]));
    }
    if (std::holds_alternative<Route>(operation)) rename("experts", "logits: columns");
    throw Error(error.status(), message);
  }
}

}  // namespace

Call::Call(std::string_view name, const nb::dict& given) : operation_(operation_named(name)) {
  bindings_.reserve(usual_bindings);
  Arguments arguments(operation_name(operation_), given, bindings_);
  read_operation(arguments, operation_);
  requires_gradient_ = arguments.requires_gradient();
  choose_place(arguments);
  device_ = place_->device();
  with_python_names(operation_, [&] { workspace_bytes_ = device_->plan(operation_).workspace_bytes; });
}

void Call::choose_place(const Arguments& arguments) {
  const bool is_named = arguments.has("device");
  Place* home = bindings_.empty() ? nullptr : bindings_.front().view.gpu;
  place_ = is_named          ? &Place::named(text_of(arguments.find("device")))
           : home != nullptr ? home
                             : &Place::cpu();
  for (const Binding& binding : bindings_) {
    const View& view = binding.view;
    if (binding.awaited || view.gpu == place_ || (view.gpu == nullptr && (is_named || place_->is_host())))
      continue;
    arguments.subject(binding.name)
        .refuse("expected an array on ", place_->name(),
                is_named ? "" : join_text(", as ", bindings_.front().name, " is"), ", got one on ",
                view.place_name());
  }
}

nb::list Call::results() const {
  nb::list wanted;
  for (const Binding& binding : bindings_) {
    if (!binding.awaited) continue;
    nb::list shape;
    for (int axis = 0; axis < binding.tensor->rank; ++axis) shape.append(binding.tensor->shape[axis]);
    wanted.append(nb::make_tuple(shape, interned(find_element(binding.tensor->type)->name)));
  }
  return wanted;
}

nb::list Call::written() const {
  nb::list names;
  for (const Binding& binding : bindings_) {
    if (binding.access != Access::read && !binding.awaited) names.append(interned(binding.name));
  }
  return names;
}

void Call::run(const nb::list& results) {
  size_t count = 0;
  for (Binding& binding : bindings_) {
    if (!binding.awaited) continue;
    const Subject subject{operation_name(operation_), binding.name};
    const View& view = binding.view = borrow(results[count++], subject);
    const Tensor& wanted = *binding.tensor;
    if (view.type->type != wanted.type || view.rank != wanted.rank || view.shape != wanted.shape ||
        view.gpu != bindings_.front().view.gpu || view.read_only || (view.bytes() != 0 && !view.is_dense())) {
      subject.refuse("expected its library to allocate ", wanted, " on ", result_place());
    }
    binding.point_to(view);
  }
  with_python_names(operation_, [&] { place_->is_host() ? run_on_host() : run_on_gpu(); });
  Sources sources;
  for (const Binding& binding : bindings_) sources.add(binding.view.data);
  sources.check();
}

void Call::run_on_host() {
  without_gil([&] {
    // Fresh pages would fault on every call.
    thread_local std::shared_ptr<Memory> kept;
    thread_local size_t kept_bytes = 0;
    std::shared_ptr<Memory> workspace = kept;
    if (workspace == nullptr || workspace_bytes_ > kept_bytes) workspace = allocate_on_host(workspace_bytes_);
    if (workspace != kept && workspace_bytes_ <= largest_kept_workspace) {
      kept = workspace;
      kept_bytes = workspace_bytes_;
    }
    device_->run(operation_, {nullptr, workspace->handle.get(), workspace_bytes_});
  });
}

// A library with an exchange orders its memory by its current stream, so a call on its arrays is only queued.
// Nothing else would keep memory alive for a kernel, so any other call is finished on return.
void Call::run_on_gpu() {
  const View* streamed = nullptr;
  bool waits = false;
  for (const Binding& binding : bindings_) {
    const View& view = binding.view;
    if (view.gpu != nullptr && view.exchange != nullptr) {
      if (streamed == nullptr) streamed = &view;
      waits = waits || view.exchange != streamed->exchange;
    } else {
      waits = waits || view.gpu == nullptr || view.is_foreign || binding.access != Access::read;
    }
  }
  waits = waits || streamed == nullptr;
  Execution execution{streamed != nullptr ? current_stream(*streamed) : nullptr, nullptr, workspace_bytes_};
  if (!waits) {
    for (const Binding& binding : bindings_) {
      if (binding.view.memory != nullptr) binding.view.memory->lent = true;
    }
    const View workspace = workspace_bytes_ != 0 ? allocate_beside(*streamed, workspace_bytes_) : View{};
    execution.workspace = workspace.data;
    return without_gil([&] { device_->run(operation_, execution); });
  }
  std::vector<void*> other_streams;
  for (const Binding& binding : bindings_) {
    if (binding.view.gpu == nullptr || !binding.view.is_foreign) continue;
    void* stream = current_stream(binding.view);
    if (stream != execution.stream) other_streams.push_back(stream);
  }
  without_gil([&] {
    for (void* stream : other_streams) device_->synchronize(stream);
    const std::shared_ptr<Memory> workspace = place_->allocate(workspace_bytes_);
    execution.workspace = workspace->handle.get();
    run_with_copies(execution);
  });
}

void Call::run_with_copies(const Execution& execution) {
  const auto is_on_host = [](const Binding& binding) { return binding.view.gpu == nullptr; };
  if (std::all_of(bindings_.begin(), bindings_.end(), is_on_host)) {
    // Copies would hide an overlap that every other device refuses.
    Checker checker(operation_name(operation_), Scrutiny::addresses);
    std::visit([&](const auto& call) { call.check(checker); }, operation_);
    checker.check_overlap({});
  }
  std::vector<std::pair<View, const Binding*>> copies;
  for (const Binding& binding : bindings_) {
    if (!is_on_host(binding)) continue;
    const View& view = binding.view;
    copies.emplace_back(binding.access == Access::write ? View::allocate(*view.type, view.sizes(), place_)
                                                        : upload(view, *place_, execution.stream),
                        &binding);
    binding.point_to(copies.back().first);
  }
  device_->run(operation_, execution);
  device_->synchronize(execution.stream);
  for (const auto& [copy, binding] : copies) {
    if (binding->access != Access::read) download(copy, binding->view, execution.stream);
  }
}

}  // namespace gatefuse::python
