#include "gguf/writer.h"

#include <algorithm>

#include "base/error.h"
#include "base/output_file.h"
#include "base/portable.h"
#include "base/text.h"

namespace gatefuse::gguf {
namespace {

using Bytes = std::vector<std::byte>;

void put_bytes(Bytes& output, std::span<const std::byte> bytes) {
  const size_t start = output.size();
  output.resize(start + bytes.size());
  std::copy(bytes.begin(), bytes.end(), output.data() + start);
}

template <class Number>
void put(Bytes& output, Number number) {
  put_bytes(output, std::as_bytes(std::span(&number, 1)));
}

void put_text(Bytes& output, std::string_view text) {
  put<uint64_t>(output, text.size());
  put_bytes(output, std::as_bytes(std::span(text)));
}

uint64_t padding(uint64_t size, uint64_t alignment) { return (alignment - size % alignment) % alignment; }

void write_zeros(const Sink& sink, uint64_t count) {
  static constexpr std::array<std::byte, 4096> zeros{};
  for (uint64_t done = 0; done < count; done += zeros.size()) {
    sink(std::span(zeros).first(std::min<uint64_t>(count - done, zeros.size())));
  }
}

// Rows that follow one another in memory go out as one piece.
void write_rows(const Tensor& tensor, const Sink& sink) {
  if (tensor.empty()) return;
  const int64_t rows = tensor.rows();
  const int64_t length = tensor.row_bytes();
  for (int64_t first = 0, end = 1; first < rows; first = end++) {
    while (end < rows && tensor.row(end) == tensor.row(end - 1) + length) ++end;
    sink({tensor.row(first), static_cast<size_t>((end - first) * length)});
  }
}

}  // namespace

OwnedValue::OwnedValue(std::string_view text) : type_(ValueType::string) { put_text(bytes_, text); }

void OwnedValue::start_array(ValueType element_type, uint64_t size) {
  put(bytes_, element_type);
  put(bytes_, size);
}

void OwnedValue::append(const OwnedValue& element) { put_bytes(bytes_, element.bytes_); }

Writer::Writer(uint32_t version) : version_(version) {
  if (version != 2 && version != 3)
    fail(Status::invalid_argument, "expected GGUF version 2 or 3, got ", version);
}

void Writer::set(std::string_view key, OwnedValue value) {
  if (key == "general.alignment") {
    const uint64_t alignment = value.view().unsigned_integer().value_or(0);
    if (value.view().type() != ValueType::u32 || alignment == 0 || alignment > limits::alignment) {
      fail(Status::invalid_argument, key, ": expected a u32 from 1 to ", limits::alignment, ", got the ",
           type_name(value.view().type()), " ", summary(value.view()));
    }
    alignment_ = alignment;
  }
  for (auto& [known, earlier] : metadata_) {
    if (known != key) continue;
    earlier = std::move(value);
    return;
  }
  metadata_.emplace_back(key, std::move(value));
}

void Writer::add_tensor(std::string_view name, Type type, std::span<const int64_t> shape, Producer producer) {
  const Tensor layout = Tensor::dense(nullptr, type, shape);
  const int block = type_info(type).block_values;
  if (*std::min_element(shape.begin(), shape.end()) < 0 || layout.columns() % block != 0) {
    fail(Status::invalid_argument, "tensor ", in_quotes(name),
         ": expected no negative size and rows that are a multiple of the block size ", block, ", got ",
         layout);
  }
  if (!names_.emplace(name).second) {
    fail(Status::invalid_argument, "tensor ", in_quotes(name), " was added before");
  }
  tensors_.push_back({std::string(name),
                      type,
                      {shape.begin(), shape.end()},
                      static_cast<uint64_t>(layout.bytes()),
                      std::move(producer)});
}

void Writer::add_tensor(std::string_view name, const Tensor& tensor) {
  add_tensor(name, tensor.type, std::span(tensor.shape).first(tensor.rank),
             [tensor](const Sink& sink) { write_rows(tensor, sink); });
}

Bytes Writer::header() const {
  Bytes output;
  put(output, std::array{'G', 'G', 'U', 'F'});
  put(output, version_);
  put<uint64_t>(output, tensors_.size());
  put<uint64_t>(output, metadata_.size());
  for (const auto& [key, value] : metadata_) {
    put_text(output, key);
    put(output, value.view().type());
    put_bytes(output, value.view().bytes());
  }
  uint64_t offset = 0;
  for (const PendingTensor& tensor : tensors_) {
    put_text(output, tensor.name);
    put(output, static_cast<uint32_t>(tensor.shape.size()));
    for (size_t axis = tensor.shape.size(); axis-- > 0;) put(output, tensor.shape[axis]);
    put(output, tensor.type);
    put(output, offset);
    offset += tensor.bytes + padding(tensor.bytes, alignment_);
  }
  return output;
}

uint64_t Writer::bytes() const {
  uint64_t sum = round_up(uint64_t{header().size()}, alignment_);
  for (const PendingTensor& tensor : tensors_) sum += round_up(tensor.bytes, alignment_);
  return sum;
}

void Writer::write(const Sink& sink) const {
  const Bytes start = header();
  sink(start);
  write_zeros(sink, padding(start.size(), alignment_));
  for (const PendingTensor& tensor : tensors_) {
    uint64_t produced = 0;
    tensor.producer([&](std::span<const std::byte> piece) {
      produced += piece.size();
      sink(piece);
    });
    if (produced != tensor.bytes) {
      fail(Status::invalid_argument, "tensor ", in_quotes(tensor.name), ": expected ", tensor.bytes,
           " bytes, got ", produced);
    }
    write_zeros(sink, padding(produced, alignment_));
  }
}

void Writer::write(const std::string& path) const {
  OutputFile file(path);
  write([&](std::span<const std::byte> piece) { file.write(piece); });
  file.commit();
}

Bytes Writer::to_bytes() const {
  Bytes output;
  write([&](std::span<const std::byte> piece) { put_bytes(output, piece); });
  return output;
}

}  // namespace gatefuse::gguf
