#include "weights/reader.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <limits>

#include "backends/reference/matrix.h"
#include "base/text.h"
#include "formats/formats.h"
#include "ops/attention.h"

namespace gatefuse::weights {

void refuse_variant(const gguf::File& file, std::string_view key, const char* feature) {
  fail(Status::unsupported, file.label(), ": key ", in_quotes(key), " asks for ", feature,
       ", which gatefuse does not support; take a file without it");
}

Reader::Reader(const gguf::File& file, std::string_view architecture, std::optional<int> layer)
    : file_(file),
      key_prefix_(join_text(architecture, ".")),
      tensor_prefix_(layer ? join_text("blk.", *layer, ".") : ""),
      layer_(layer.value_or(0)) {}

void Reader::refuse_key(const char* name, const std::string& reason) const {
  fail(Status::bad_file, file_.label(), ": key ", in_quotes(key(name)), reason);
}

void Reader::require_neutral(const char* name, const char* feature,
                             const std::function<bool(const gguf::Value&)>& is_neutral) const {
  const gguf::Value* value = file_.find_value(key(name));
  if (value != nullptr && !is_neutral(*value)) refuse_variant(file_, key(name), feature);
}

int Reader::head_size() const {
  const int heads = integer("attention.head_count", 1, INT16_MAX);
  return integer("attention.key_length", 1, max_head_size, integer("embedding_length", 1, INT_MAX) / heads);
}

int Reader::integer(const char* name, int least, int most, std::optional<int> absent) const {
  const gguf::Value* stored = file_.find_value(key(name));
  if (stored == nullptr) {
    if (!absent) refuse_key(name, " is missing");
    return *absent;
  }
  const std::vector<gguf::Value> own = stored->elements(layer_, 1);
  const gguf::Value& value = own.empty() ? *stored : own.front();
  const auto number = value.integer();
  if (!number || *number < least || *number > most) {
    refuse_key(name, join_text(": expected an integer from ", least, " to ", most, ", got ", summary(value)));
  }
  return static_cast<int>(*number);
}

float Reader::number(const char* name, std::optional<float> absent) const {
  const auto number = file_.number(key(name));
  if (!number) {
    if (!absent) refuse_key(name, " is missing");
    return *absent;
  }
  if (!(*number >= 0 && *number <= std::numeric_limits<float>::max())) {
    refuse_key(name, join_text(": expected a finite number that is not negative, got ", *number));
  }
  return static_cast<float>(*number);
}

bool Reader::boolean(const char* name, bool absent) const {
  return file_.boolean(key(name)).value_or(absent);
}

float Reader::multiplier(const char* name, float unused) const {
  const float value = number(name, 0);
  return value != 0 ? value : unused;
}

bool Reader::has(std::string_view name) const {
  return file_.find_tensor(join_text(tensor_prefix_, name)) != nullptr;
}

Tensor Reader::packed(std::string_view name, Checker::Shape shape, Need need) {
  return read(name, shape, need, formats::decodable_types);
}

Tensor Reader::floats(std::string_view name, Checker::Shape shape, Need need) {
  const Tensor tensor = read(name, shape, need, std::array{Type::f32, Type::f16, Type::bf16});
  // A bias of minus infinity rules an expert out.
  if (tensor) check_values(name, tensor, true);
  return tensor;
}

Tensor Reader::scales(std::string_view name, int64_t matrices) {
  // That one is for kernels that round the activations to the weights' format. Ours choose their own scale.
  read(join_text(name, ".input_scale"), {Checker::any}, Need::optional, std::array{Type::f32});
  const std::string whole_name = join_text(name, ".scale");
  const Tensor tensor = read(whole_name, {matrices}, Need::optional, std::array{Type::f32});
  if (tensor) check_values(whole_name, tensor, false);
  return tensor;
}

Tensor Reader::router(Checker::Shape shape, std::string_view name) {
  const Tensor tensor = packed(name, shape);
  check_values(name, tensor, false);
  return tensor;
}

void Reader::check_values(std::string_view name, const Tensor& tensor, bool allows_infinity) const {
  if (!file_.has_data()) return;
  std::vector<double> values(tensor.columns());
  for (int64_t row = 0; row < tensor.rows(); ++row) {
    reference::decode_row(tensor, row, values.data());
    for (const double value : values) {
      if (allows_infinity ? !std::isnan(value) : std::isfinite(value)) continue;
      fail(Status::bad_file, file_.label(), ": tensor ", in_quotes(join_text(tensor_prefix_, name)),
           " holds ", std::isnan(value) ? "NaN" : "an infinity",
           ", so the file is damaged; download or convert it again");
    }
  }
}

Tensor Reader::read(std::string_view name, Checker::Shape shape, Need need, std::span<const Type> types) {
  const std::string whole_name = join_text(tensor_prefix_, name);
  const std::string place = join_text(file_.label(), ": tensor ", in_quotes(whole_name));
  const gguf::TensorInfo* info = file_.find_tensor(whole_name);
  if (info == nullptr) {
    if (need == Need::required) fail(Status::bad_file, place, " is missing");
    return {};
  }
  read_.insert(info->name);
  if (std::find(types.begin(), types.end(), info->type) == types.end()) {
    std::string known;
    for (const Type type : types) known += join_text(known.empty() ? "" : ", ", type);
    fail(Status::unsupported, place, ": expected one of ", known, ", got ", info->type,
         "; take another quantization of the model, such as Q4_K_M or Q8_0");
  }
  // Writers drop or keep leading axes of size 1 as they please.
  Tensor tensor = file_.view(*info);
  while (tensor.rank > std::ssize(shape) && tensor.shape[0] == 1) tensor = tensor.select(0, 0);
  while (tensor.rank < std::ssize(shape)) tensor = tensor.repeat(0, 1);
  const auto fits = [](int64_t wanted, int64_t size) {
    return size > 0 && (wanted == Checker::any || wanted == size);
  };
  if (!std::equal(shape.begin(), shape.end(), tensor.shape.begin(), tensor.shape.begin() + tensor.rank,
                  fits)) {
    fail(Status::bad_file, place, ": expected shape ", pattern_text(shape), ", got ",
         shape_text(info->shape()));
  }
  return Tensor::dense(tensor.data, tensor.type, std::span(tensor.shape).first(tensor.rank));
}

void Reader::refuse_unread(std::string_view prefix) const {
  for (const std::string_view name : file_.tensors_with(join_text(tensor_prefix_, prefix))) {
    if (read_.contains(name)) continue;
    fail(Status::unsupported, file_.label(), ": tensor ", in_quotes(name),
         " belongs to a variant of the architecture that is not supported; take a file without it");
  }
}

}  // namespace gatefuse::weights
