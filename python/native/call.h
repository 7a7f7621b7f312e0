// One call of an operator, in two steps, between which Python allocates the results in its caller's library.
#pragma once

#include "operators.h"

namespace gatefuse::python {

class Call {
 public:
  // Borrows the arrays, chooses the device and checks the arguments.
  Call(std::string_view name, const nb::dict& given);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  nb::list results() const;  // the shape and the type's name of each
  const char* result_place() const { return bindings_.front().view.place_name(); }
  bool requires_gradient() const { return requires_gradient_; }
  nb::list written() const;  // the names of the arguments that the call changes

  void run(const nb::list& results);

 private:
  void choose_place(const Arguments& arguments);
  void run_on_host();
  void run_on_gpu();
  void run_with_copies(const Execution& execution);

  Operation operation_;
  std::vector<Binding> bindings_;
  Place* place_ = nullptr;
  std::shared_ptr<Device> device_;
  size_t workspace_bytes_ = 0;
  bool requires_gradient_ = false;
};

}  // namespace gatefuse::python
