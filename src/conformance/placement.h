// Puts arrays and workspaces on a device so that a stray access shows.
//
// In host memory a buffer touches a guard page. In device memory it fills an allocation of its own, whose
// bounds a sanitizer knows. Gaps in inputs hold NaN; outputs and workspaces lie between canary bytes.
#pragma once

#include "conformance/problem.h"
#include "device/device.h"

namespace gatefuse::conformance {

struct Queue {
  Device& device;
  void* stream;
};

class PlacedArray {
 public:
  PlacedArray(Queue queue, const Array& array);

  const Tensor& view() const { return view_; }
  void upload(const HostTensor& content) const;
  // Throws if a byte outside the view has changed.
  HostTensor download() const;

 private:
  Tensor view_of(std::byte* memory) const;

  Queue queue_;
  Tensor view_;
  bool distant_;
  std::byte filler_;
  int64_t offset_ = 0;  // of the view's data
  int64_t bytes_ = 0;
  std::shared_ptr<std::byte> memory_;
};

// Exactly the size asked for, at an odd address.
class Workspace {
 public:
  Workspace(Queue queue, size_t bytes);

  Execution filled_with_nan() const;
  // The same size at the very end of the allocation, with other contents.
  Execution at_the_end() const;
  // Throws if a byte around filled_with_nan() has changed.
  void check() const;

 private:
  Queue queue_;
  size_t bytes_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace gatefuse::conformance
