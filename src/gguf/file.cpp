#include "gguf/file.h"

#include "base/error.h"
#include "base/text.h"

namespace gatefuse::gguf {
namespace {

template <class Result>
Result typed_value(const File& file, std::string_view key, Result (Value::*read)() const, const char* kind) {
  const Value* value = file.find_value(key);
  if (value == nullptr) return {};
  const Result result = (value->*read)();
  if (!result) {
    fail(Status::bad_file, file.label(), ": key ", in_quotes(key), ": expected ", kind, ", got ",
         summary(*value));
  }
  return result;
}

template <class Index>
std::vector<std::string_view> names_with(const Index& index, std::string_view prefix) {
  std::vector<std::string_view> names;
  for (auto entry = index.lower_bound(prefix); entry != index.end() && entry->first.starts_with(prefix);
       ++entry)
    names.push_back(entry->first);
  return names;
}

}  // namespace

File::File(const std::string& path) : label_(printable(path)) {
  const auto bytes = mappings_.emplace_back(path).bytes();
  header_ = parse_header({bytes}, label_);
  parts_ = {{path, bytes.size(), bytes}};
  map_other_parts();
  if (parts_.size() > 1) join_parts();
  index();
}

File::File(std::span<const std::byte> bytes, const std::string& name)
    : label_(printable(name)), parts_{{name, bytes.size(), bytes}}, header_(parse_header({bytes}, label_)) {
  index();
  if (integer("split.count").value_or(1) > 1) {
    fail(Status::bad_file, label_, ": this is one part of a split model, which must be opened by its path");
  }
}

File::File(const std::string& name, std::span<const FileStart> starts)
    : label_(printable(name)), has_data_(false) {
  if (starts.empty()) fail(Status::invalid_argument, label_, ": expected at least one part, got none");
  for (const auto& [bytes, file_bytes] : starts) {
    parts_.push_back(
        {starts.size() == 1 ? name : join_text(name, " (part ", parts_.size() + 1, ")"), file_bytes, bytes});
  }
  join_parts();
  index();
}

File File::headers() const {
  check_unchanged();
  std::vector<FileStart> starts;
  starts.reserve(parts_.size());
  for (const Part& part : parts_) starts.push_back({part.known, part.bytes});
  return {label_, starts};
}

void File::index() {
  constexpr uintptr_t spacing = 256;
  uintptr_t placeholder = spacing;
  for (TensorInfo& tensor : header_.tensors) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): nothing is read there
    const auto* nowhere = reinterpret_cast<const std::byte*>(placeholder);
    tensor.data = has_data_ ? parts_[tensor.part].known.data() + tensor.offset : nowhere;
    placeholder += (tensor.bytes.value_or(0) / spacing + 1) * spacing;
  }
  for (const Entry& entry : header_.metadata) {
    if (!values_.emplace(entry.key, &entry.value).second) {
      fail(Status::bad_file, label_, ": the key ", in_quotes(entry.key), " appears twice");
    }
  }
  for (const TensorInfo& tensor : header_.tensors) {
    if (!tensors_.emplace(tensor.name, &tensor).second) {
      fail(Status::bad_file, label_, ": the tensor ", in_quotes(tensor.name), " appears twice");
    }
  }
}

void File::check_unchanged() const {
  for (const MappedFile& mapping : mappings_) check_source(mapping.bytes().data());
}

std::vector<std::string_view> File::keys_with(std::string_view prefix) const {
  return names_with(values_, prefix);
}

std::vector<std::string_view> File::tensors_with(std::string_view prefix) const {
  return names_with(tensors_, prefix);
}

const Value* File::find_value(std::string_view key) const {
  const auto found = values_.find(key);
  return found != values_.end() ? found->second : nullptr;
}

const TensorInfo* File::find_tensor(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found != tensors_.end() ? found->second : nullptr;
}

std::optional<int64_t> File::integer(std::string_view key) const {
  return typed_value(*this, key, &Value::integer, "an integer");
}

std::optional<double> File::number(std::string_view key) const {
  return typed_value(*this, key, &Value::number, "a number");
}

std::optional<bool> File::boolean(std::string_view key) const {
  return typed_value(*this, key, &Value::boolean, "true or false");
}

std::optional<std::string_view> File::text(std::string_view key) const {
  return typed_value(*this, key, &Value::text, "a string");
}

Tensor File::view(const TensorInfo& tensor) const {
  if (!tensor.bytes) {
    fail(Status::unsupported, label_, ": tensor ", in_quotes(tensor.name), " has the unknown ", tensor.type);
  }
  const std::byte* data = tensor.data;
  if (reinterpret_cast<uintptr_t>(data) % type_info(tensor.type).alignment != 0) {
    const std::lock_guard lock(copies_mutex_);
    data = aligned_copies_.try_emplace(&tensor, data, data + *tensor.bytes).first->second.data();
  }
  return Tensor::dense(data, tensor.type, tensor.shape());
}

}  // namespace gatefuse::gguf
