// Argument checks, with messages of the form "operator: argument: expected ..., got ...".
#pragma once

#include <array>
#include <initializer_list>

#include "base/error.h"
#include "base/tensor.h"
#include "ops/field.h"

namespace gatefuse {

// Planning needs only shapes and types. Running also needs addresses.
enum class Scrutiny { shapes, addresses };

class Checker {
 public:
  static constexpr int64_t any = -1;  // in a shape, matches every size
  using Shape = std::initializer_list<int64_t>;

  Checker(const char* operation, Scrutiny scrutiny) : operation_(operation), scrutiny_(scrutiny) {}

  // Each of these checks one view and notes it as an input. An empty Shape matches every rank.
  void floats(const char* name, const Tensor& tensor, Shape shape);  // f32, f16 or bf16
  void optional_floats(const char* name, const Tensor& tensor, Shape shape);
  void typed(const char* name, const Tensor& tensor, Type type, Shape shape);
  void optional_scales(const char* name, const Tensor& tensor, int64_t matrices);  // f32, one for each
  void ids(const char* name, const Tensor& tensor, Shape shape);                   // i32 or i64
  void packed(const char* name, const Tensor& tensor, Shape shape);

  // Marks a view that was checked before as written. It may be exactly the view `in_place_of`.
  void writes(const Tensor& tensor, const Tensor* in_place_of = nullptr);
  void same_shape(const char* name, const Tensor& tensor, const Tensor& expected) const;
  // Refuses a tensor that means something only with another, which was left out.
  void absent_without(const char* other, const char* name, const Tensor& tensor) const;
  void finite(const char* name, float value) const;
  void not_negative(const char* name, float value) const;  // and finite

  // Refuses outputs that overlap themselves or another argument, and a workspace that overlaps any.
  void check_overlap(const Tensor& workspace) const;
  // False if every output is empty, as with no tokens.
  bool writes_anything() const;

  template <class... Parts>
  void require(bool holds, const char* name, const Parts&... parts) const {
    if (!holds) fail(Status::invalid_argument, operation_, ": ", name, ": ", parts...);
  }

 private:
  struct Argument {
    const char* name;
    const Tensor* tensor;
    const Tensor* in_place_of;
    bool written;
  };

  void view(const char* name, const Tensor& tensor, Shape shape);
  void layout(const char* name, const Tensor& tensor) const;

  const char* operation_;
  Scrutiny scrutiny_;
  std::array<Argument, 32> arguments_{};
  size_t count_ = 0;
};

std::string pattern_text(Checker::Shape shape);  // "[any, 3]"

}  // namespace gatefuse
