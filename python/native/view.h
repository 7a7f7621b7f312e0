// An array of any library or of our own, and copies of it between devices.
#pragma once

#include <optional>

#include "place.h"

namespace gatefuse::python {

struct ElementType {
  const char* name;  // as NumPy and PyTorch spell it
  dlpack::Element element;
  std::optional<Type> type;  // none for the bytes of packed weights
};
// Null for what no operator takes.
const ElementType* find_element(dlpack::Element element);
const ElementType* find_element(std::string_view name);
const ElementType* find_element(Type type);

// Unlike in a Tensor, the last axis has a stride too.
struct View {
  std::byte* data = nullptr;
  const ElementType* type = nullptr;
  int rank = 0;
  std::array<int64_t, max_rank> shape{};
  std::array<int64_t, max_rank> strides{};  // in bytes
  Place* gpu = nullptr;                     // null for host memory
  bool read_only = false;

  std::shared_ptr<const void> owner;
  bool is_foreign = false;                     // borrowed from another library; releasing it needs the GIL
  Memory* memory = nullptr;                    // if the owner is one
  const dlpack::Exchange* exchange = nullptr;  // if its library has one

  // Dense, and with any contents.
  static View allocate(const ElementType& type, std::span<const int64_t> shape, Place* gpu);

  std::span<const int64_t> sizes() const { return std::span(shape).first(rank); }
  const char* place_name() const { return gpu != nullptr ? gpu->name().c_str() : "cpu"; }
  int64_t bytes() const;  // without the gaps
  void make_dense();
  bool is_dense() const;
};

// These take no GIL, and are complete on return. No byte in the gaps of a host view is touched.
View upload(const View& host, Place& gpu, void* stream);  // dense
void download(const View& from, const View& host, void* stream);
void copy_elements(const View& from, const View& to);  // both on the host

}  // namespace gatefuse::python
