#include "ops/checker.h"

#include <algorithm>
#include <cmath>

#include "formats/formats.h"

namespace gatefuse {
namespace {

// Kernels index one axis with 32 bits; offsets have 64.
constexpr int64_t longest_axis = (int64_t{1} << 31) - 1024;
constexpr double largest_extent = 0x1p56;

bool matches(const Tensor& tensor, Checker::Shape shape) {
  const auto fits = [](int64_t wanted, int64_t size) { return wanted == Checker::any || wanted == size; };
  return std::equal(shape.begin(), shape.end(), tensor.shape.begin(), tensor.shape.begin() + tensor.rank,
                    fits);
}

}  // namespace

std::string pattern_text(Checker::Shape shape) {
  std::string text = "[";
  for (const int64_t size : shape) {
    text += join_text(text.size() > 1 ? ", " : "", size == Checker::any ? "any" : to_text(size));
  }
  return text + "]";
}

void Checker::view(const char* name, const Tensor& tensor, Shape shape) {
  require(tensor.rank != 0, name, "expected a tensor, got nothing");
  require(tensor.rank > 0 && tensor.rank <= max_rank, name, "expected 1 to ", max_rank, " axes, got ",
          tensor.rank);
  require(find_type(tensor.type) != nullptr, name, "expected a GGUF type, got ", tensor.type);
  if (shape.size() != 0 && !matches(tensor, shape)) {
    require(false, name, "expected shape ", pattern_text(shape), ", got ", tensor);
  }
  layout(name, tensor);
  arguments_.at(count_++) = {name, &tensor, nullptr, false};
}

void Checker::layout(const char* name, const Tensor& tensor) const {
  const TypeInfo& info = type_info(tensor.type);
  double values = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t size = tensor.shape[axis];
    require(size >= 0 && size <= longest_axis, name, "expected sizes from 0 to ", longest_axis, ", got ",
            tensor);
    values *= static_cast<double>(std::max<int64_t>(size, 1));
    if (axis + 1 == tensor.rank || size <= 1) continue;
    const int64_t stride = tensor.strides[axis];
    require(std::abs(static_cast<double>(stride)) * static_cast<double>(size) < largest_extent, name,
            "expected a view of under 2^56 bytes, got a stride of ", stride, " on ", tensor);
    require(stride % info.alignment == 0, name, "expected strides that are multiples of ", info.alignment,
            " bytes, got ", stride);
  }
  require(values < largest_extent, name, "expected under 2^56 values, got ", tensor);
  require(tensor.columns() % info.block_values == 0, name, "expected rows that are a multiple of ", info.name,
          "'s block size ", info.block_values, ", got ", tensor.columns());
  if (scrutiny_ == Scrutiny::shapes || tensor.empty()) return;
  require(tensor.data != nullptr, name, "expected data, got a null pointer");
  const uintptr_t misalignment = reinterpret_cast<uintptr_t>(tensor.data) % info.alignment;
  require(misalignment == 0, name, "expected data aligned to ", info.alignment, " bytes, got an address ",
          misalignment, " past that");
}

void Checker::floats(const char* name, const Tensor& tensor, Shape shape) {
  require(!tensor || is_float(tensor.type), name, "expected F32, F16 or BF16, got ", tensor.type);
  view(name, tensor, shape);
}

void Checker::optional_floats(const char* name, const Tensor& tensor, Shape shape) {
  if (tensor) floats(name, tensor, shape);
}

void Checker::typed(const char* name, const Tensor& tensor, Type type, Shape shape) {
  require(!tensor || tensor.type == type, name, "expected ", type, ", got ", tensor.type);
  view(name, tensor, shape);
}

void Checker::optional_scales(const char* name, const Tensor& tensor, int64_t matrices) {
  if (tensor) typed(name, tensor, Type::f32, {matrices});
}

void Checker::ids(const char* name, const Tensor& tensor, Shape shape) {
  require(!tensor || tensor.type == Type::i32 || tensor.type == Type::i64, name, "expected I32 or I64, got ",
          tensor.type);
  view(name, tensor, shape);
}

void Checker::packed(const char* name, const Tensor& tensor, Shape shape) {
  view(name, tensor, shape);
  if (formats::is_decodable(tensor.type)) return;
  std::string known;
  for (const Type type : formats::decodable_types) known += join_text(known.empty() ? "" : ", ", type);
  fail(Status::unsupported, operation_, ": ", name, ": expected one of ", known, ", got ", tensor.type);
}

void Checker::writes(const Tensor& tensor, const Tensor* in_place_of) {
  for (Argument& argument : std::span(arguments_).first(count_)) {
    if (argument.tensor == &tensor) argument = {argument.name, &tensor, in_place_of, true};
  }
}

void Checker::same_shape(const char* name, const Tensor& tensor, const Tensor& expected) const {
  const auto shape = std::span(expected.shape).first(expected.rank);
  if (tensor.rank == expected.rank && std::equal(shape.begin(), shape.end(), tensor.shape.begin())) return;
  require(false, name, "expected shape ", shape_text(shape), ", got ", tensor);
}

void Checker::absent_without(const char* other, const char* name, const Tensor& tensor) const {
  require(!tensor, other, "expected a tensor, since there is ", name, ", got nothing");
}

void Checker::finite(const char* name, float value) const {
  require(std::isfinite(value), name, "expected a finite number, got ", value);
}

void Checker::not_negative(const char* name, float value) const {
  finite(name, value);
  require(value >= 0, name, "expected a number that is not negative, got ", value);
}

bool Checker::writes_anything() const {
  return std::any_of(arguments_.begin(), arguments_.begin() + count_,
                     [](const Argument& argument) { return argument.written && !argument.tensor->empty(); });
}

void Checker::check_overlap(const Tensor& workspace) const {
  const auto arguments = std::span(arguments_).first(count_);
  for (const Argument& output : arguments) {
    const Tensor& written = *output.tensor;
    require(!may_overlap(written, workspace), "workspace",
            "expected memory of its own, got memory that overlaps ", output.name);
    if (!output.written) continue;
    require(!may_overlap_itself(written), output.name,
            "expected rows that are apart, got strides that overlap them");
    for (const Argument& other : arguments) {
      if (&other == &output || (other.tensor == output.in_place_of && same_view(written, *other.tensor)))
        continue;
      require(!may_overlap(written, *other.tensor), output.name,
              "expected memory of its own, got a view that overlaps ", other.name);
    }
  }
}

}  // namespace gatefuse
